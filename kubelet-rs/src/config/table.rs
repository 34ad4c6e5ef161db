//! The kubelet's flags and `KubeletConfiguration` fields, which `settings.txt` lists.

use std::sync::LazyLock;

use component::config::{Precedence, Table, TypeCheck, parse_settings};

pub(super) static TABLE: LazyLock<Table> = LazyLock::new(|| Table {
    api_version: "kubelet.config.k8s.io/v1beta1",
    kind: "KubeletConfiguration",
    precedence: Precedence::Flags,
    type_check: TypeCheck::Layers,
    hide_unsupported_flags: false,
    settings: parse_settings(include_str!("settings.txt")),
});
