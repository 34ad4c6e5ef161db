//! The table of settings agrees with `Config` and with the manual.

use std::fmt::Write;
use std::fs;
use std::path::Path;

use component::config::{Layers, Support};
use serde_json::json;

use crate::config::load::decode;
use crate::config::table::TABLE;

/// The compiler warns of a field that nothing reads, so together they show that each honoured setting is used.
#[test]
fn every_honoured_setting_is_a_field() {
    let read_while_layering = [
        "config",
        "config-dir",
        "featureGates",
        "mergeDefaultEvictionSettings",
    ];
    for setting in TABLE
        .settings
        .iter()
        .filter(|setting| setting.support == Support::Honoured)
    {
        let mut layers = Layers::new(&TABLE);
        layers.set_default(setting.key(), json!("1"));
        // A type error also shows that the field exists.
        let unknown = decode(&layers)
            .is_ok_and(|decoded| decoded.unknown_fields.contains(&setting.key().to_owned()));
        assert_eq!(
            unknown,
            read_while_layering.contains(&setting.key()),
            "{}",
            setting.key()
        );
    }
}

#[test]
fn the_manual_shows_the_table() {
    let mut page =
        "# The kubelet's settings\n\nGenerated from `kubelet-rs/src/config/settings.txt`. \
                    [Configuration](configuration.md) says how the sources combine.\n"
            .to_owned();
    for section in TABLE
        .settings
        .chunk_by(|one, next| one.section == next.section)
    {
        let head =
            "| Field | Flag | Default | Support | Meaning, or reason |\n|---|---|---|---|---|";
        writeln!(page, "\n## {}\n\n{head}", section[0].section.unwrap()).unwrap();
        for setting in section {
            let code = |prefix, text: Option<&str>| {
                text.map(|text| format!("`{prefix}{text}`"))
                    .unwrap_or_default()
            };
            let cells = [
                code("", setting.fields.first().copied()),
                code("--", setting.flag),
                code("", setting.default),
            ]
            .join(" | ");
            let support = match setting.support {
                Support::Honoured => "honoured",
                Support::Inert => "no effect",
                Support::Refused => "**refused**",
            };
            writeln!(page, "| {cells} | {support} | {} |", setting.description).unwrap();
        }
    }
    let path = Path::new("../docs/settings.md");
    if std::env::var_os("UPDATE_DOCS").is_some() {
        fs::write(path, &page).unwrap();
    }
    assert!(
        fs::read_to_string(path).unwrap() == page,
        "run the tests with UPDATE_DOCS=1"
    );
}
