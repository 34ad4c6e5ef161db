//! Imports between the kubelet's top-level modules run one way.

use walkdir::WalkDir;

/// From the bottom up, as in `ARCHITECTURE.md`. A module uses only those before it.
const ORDER: &str =
    "clock overdue quantity rate recovery whole_file file_watch grpc metrics config spec machine events identity
    runtime registry sources probes devices volumes stats resources node admission
    pod server explain daemon commands fuzzing simulation";

#[test]
fn no_module_uses_one_above_it() {
    let rank = |module: &str| ORDER.split_whitespace().position(|name| name == module);
    for file in WalkDir::new("src")
        .into_iter()
        .map(Result::unwrap)
        .filter(|entry| entry.file_type().is_file())
    {
        let module = file
            .path()
            .iter()
            .nth(1)
            .unwrap()
            .to_str()
            .unwrap()
            .split('.')
            .next()
            .unwrap();
        if ["lib", "main"].contains(&module) {
            continue;
        }
        let own = rank(module).unwrap_or_else(|| panic!("{module} has no place in ORDER"));
        for path in std::fs::read_to_string(file.path())
            .unwrap()
            .split("crate::")
            .skip(1)
        {
            let heads = path
                .strip_prefix('{')
                .map_or(path.split([':', ';', ')']).next(), |list| {
                    list.split('}').next()
                });
            for used in heads.unwrap().split(',').map(str::trim) {
                assert!(
                    rank(used).is_some_and(|used| used <= own),
                    "{} uses {used}",
                    file.path().display()
                );
            }
        }
    }
}
