//! Has the linker set apart the code that seldom runs. See `tests/seldom-run/find`.

fn main() {
    println!("cargo::rerun-if-changed=seldom-run.ld");
    if std::env::var("PROFILE").is_ok_and(|profile| profile == "release") {
        let script = std::path::absolute("seldom-run.ld").expect("cargo to run this in the package's folder");
        println!("cargo::rustc-link-arg-bins=-T{}", script.display());
    }
}
