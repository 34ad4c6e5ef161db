use std::sync::LazyLock;

use clap::Command;
use serde_json::json;

use super::*;

const SETTINGS: &str = "\
- | root-dir | path | /var/lib | honoured | A flag with no field
name | name | text | - | honoured | A string
a.period, b.period | period | duration | 1m | honoured | A flag with two fields
labels | labels | map | - | honoured | A map
gates | gates | feature-gates | - | honoured | A map that merges
old | - | int | - | inert | A field with no effect
";

static FLAGS_WIN: LazyLock<Table> = LazyLock::new(|| table(Precedence::Flags, TypeCheck::Layers));
static FILE_WINS: LazyLock<Table> =
    LazyLock::new(|| table(Precedence::File { except: &["name"] }, TypeCheck::Parsers));

fn table(precedence: Precedence, type_check: TypeCheck) -> Table {
    Table {
        api_version: "v1",
        kind: "Test",
        precedence,
        type_check,
        hide_unsupported_flags: false,
        settings: parse_settings(SETTINGS),
    }
}

fn read_file(layers: &mut Layers, fields: &str) -> Result<Vec<UnusedField>, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("apiVersion: v1\nkind: Test\n{fields}")).unwrap();
    layers.read_file(file.path())
}

fn load(table: &'static Table, files: &[&str], flags: &[&str]) -> Result<Layers, Error> {
    let command = Command::new("test").no_binary_name(true);
    let matches = command.args(table.arguments()).try_get_matches_from(flags);
    let mut layers = Layers::new(table);
    for fields in files {
        read_file(&mut layers, fields)?;
    }
    layers.read_flags(&matches.unwrap())?;
    Ok(layers)
}

#[test]
fn later_files_merge_and_flags_replace_all_maps_but_feature_gates() {
    let files = [
        "labels: {x: 1, z: 2}\ngates: {A: true}\na: {period: 90s}",
        "labels: {z: null}\na: null",
    ];
    let layers = load(&FLAGS_WIN, &files, &[]).unwrap();
    let expected = json!({"labels": {"x": "1"}, "gates": {"A": true}});
    assert_eq!(layers.document(), expected);
    assert_eq!(layers.document_with_defaults()["b"]["period"], "1m0s");

    let flags = ["--labels=w=3", "--gates=B=false", "--root-dir=/x"];
    let layers = load(&FLAGS_WIN, &files, &flags).unwrap();
    let expected = json!({"labels": {"w": "3"}, "gates": {"A": true, "B": false}});
    assert_eq!(layers.document(), expected);
    assert_eq!(layers.origin("labels").to_string(), "--labels");
}

#[test]
fn a_file_that_wins_yields_only_to_the_exceptions() {
    let document = |files, flags| load(&FILE_WINS, files, flags).unwrap().document();
    assert_eq!(
        document(&[], &["--period=5s"]),
        json!({"a": {"period": "5s"}, "b": {"period": "5s"}})
    );
    assert_eq!(
        document(&["name: file"], &["--period=5s", "--name=flag"]),
        json!({"name": "flag"})
    );
    assert_eq!(
        document(&["name: file"], &["--name="]),
        json!({"name": "file"})
    );
}

#[test]
fn a_wrong_type_is_an_error_unless_it_is_left_to_serde() {
    for (fields, message) in [
        ("a: 3", "field a: expected a map, found 3"),
        ("name: [1]", "field name: expected a string, found [1]"),
    ] {
        let error = load(&FLAGS_WIN, &[fields], &[]).err().unwrap();
        assert!(error.to_string().ends_with(message), "{error}");
        assert_eq!(
            load(&FILE_WINS, &[fields], &[]).unwrap().document(),
            crate::document::parse(fields.as_bytes()).unwrap()
        );
    }
}

#[test]
fn unknown_and_inert_fields_are_returned() {
    let fields = "a: {perod: 1s}\nname: x\nold: 1";
    let unused = read_file(&mut Layers::new(&FLAGS_WIN), fields).unwrap();
    let mut unused: Vec<_> = unused
        .iter()
        .map(|field| (field.path(), field.is_known))
        .collect();
    unused.sort();
    assert_eq!(unused, [("a.perod".into(), false), ("old".into(), true)]);
}
