//! Imports between the kubelet's top-level modules run one way.

use std::path::Path;

use walkdir::WalkDir;

/// From the bottom up, as in `ARCHITECTURE.md`. A module uses only those before it.
const ORDER: &str =
    "clock hash ids last_error slow_warning quantity rate_limiter panic_recovery retry file_watch grpc plugins
    metrics config traces spec machine events identity
    runtime pod_store sources probes allocation dra devices volumes stats resources node admission
    pod server explain daemon commands fuzzing simulation";

fn rank(module: &str) -> Option<usize> {
    ORDER.split_whitespace().position(|name| name == module)
}

/// The top-level module of a file below `src/`.
fn module_of(file: &Path) -> &str {
    let top_level = Path::new(file.iter().nth(1).expect("a path below src/"));
    let name = top_level.file_stem().and_then(|stem| stem.to_str());
    name.expect("a file name in UTF-8")
}

/// The top-level modules that the source names in paths from the crate's root.
fn used_modules(source: &str) -> impl Iterator<Item = &str> {
    source.split("crate::").skip(1).flat_map(|path| {
        let modules = match path.strip_prefix('{') {
            Some(list) => list.split('}').next(),
            None => path.split([':', ';', ')']).next(),
        };
        modules.unwrap_or_default().split(',').map(str::trim)
    })
}

#[test]
fn no_module_uses_one_above_it() {
    let files = WalkDir::new("src")
        .into_iter()
        .map(Result::unwrap)
        .filter(|entry| entry.file_type().is_file());
    for file in files {
        let module = module_of(file.path());
        if ["lib", "main"].contains(&module) {
            continue;
        }
        let own_rank = rank(module).unwrap_or_else(|| panic!("{module} has no place in ORDER"));
        let source = std::fs::read_to_string(file.path()).unwrap();
        for used in used_modules(&source) {
            assert!(
                rank(used).is_some_and(|used_rank| used_rank <= own_rank),
                "{} uses {used}",
                file.path().display()
            );
        }
    }
}
