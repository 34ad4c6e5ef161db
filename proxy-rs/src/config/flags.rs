//! The proxy's flags and `KubeProxyConfiguration` fields, which `settings.txt` lists.

use std::sync::LazyLock;

use clap::Command;
use component::config::{Precedence, Table, TypeCheck, parse_settings};

pub(super) static TABLE: LazyLock<Table> = LazyLock::new(|| Table {
    api_version: "kubeproxy.config.k8s.io/v1alpha1",
    kind: "KubeProxyConfiguration",
    precedence: Precedence::File {
        except: &["hostname-override", "v", "logging-format"],
    },
    type_check: TypeCheck::Parsers,
    hide_unsupported_flags: true,
    settings: parse_settings(include_str!("settings.txt")),
});

/// The daemon's command line, without its subcommands.
pub(crate) fn command() -> Command {
    Command::new("proxy-rs")
        .about("Sends the traffic of Kubernetes Services to their endpoints, in the place of kube-proxy")
        .args_override_self(true)
        .args(TABLE.arguments())
}

#[cfg(test)]
mod tests {
    use component::config::{Setting, Support};

    use super::*;

    #[test]
    fn the_manual_lists_the_table() {
        let row = |setting: &Setting| {
            let support = match setting.support {
                Support::Honoured => "honoured",
                Support::Inert => "no effect",
                Support::Refused => "refused",
            };
            let fields: Vec<_> = setting
                .fields
                .iter()
                .map(|field| format!("`{field}`"))
                .collect();
            Some(format!(
                "| `--{}` | {} | {support} | {} |\n",
                setting.flag?,
                fields.join(", "),
                setting.description()
            ))
        };
        let inert_fields: Vec<_> = TABLE
            .fields()
            .filter(|(_, setting)| setting.support == Support::Inert)
            .map(|(field, _)| field)
            .collect();
        let page = format!(
            "# The proxy's settings\n\nGenerated from `proxy-rs/src/config/settings.txt` by `UPDATE_DOCS=1 cargo test --lib`.\n\n\
             | Flag | Field | Support | Note |\n|---|---|---|---|\n{}\nThese fields have no effect: `{}`.\n",
            TABLE.settings.iter().filter_map(row).collect::<String>(),
            inert_fields.join("`, `")
        );
        let path = "../docs/proxy-settings.md";
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(path, &page).unwrap();
        }
        assert!(
            std::fs::read_to_string(path).unwrap() == page,
            "run the tests with UPDATE_DOCS=1"
        );
    }
}
