//! Compiles the kernel programs with clang.

use std::env;
use std::error::Error;
use std::process::Command;

const INSTALL_HINT: &str = "the eBPF programs need clang and libbpf's headers (on Debian: apt-get install clang libbpf-dev)";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=programs");
    let target = if env::var("CARGO_CFG_TARGET_ENDIAN")? == "big" {
        "bpfeb"
    } else {
        "bpfel"
    };
    // Debian keeps `asm/types.h` in a directory for each architecture, where clang looks only for native code. The
    // building machine's serves any target, since the programs use only types of a fixed size.
    let headers = format!("-I/usr/include/{}-linux-gnu", env::consts::ARCH);
    let status = Command::new("clang")
        .args([
            "-target",
            target,
            "-O2",
            "-g",
            "-Wall",
            "-Werror",
            &headers,
            "-c",
            "programs/sockets.c",
            "-o",
        ])
        .arg(env::var("OUT_DIR")? + "/sockets.o")
        .status()
        .map_err(|error| format!("cannot run clang: {error}; {INSTALL_HINT}"))?;
    if status.success() {
        Ok(())
    } else {
        Err(format!("clang failed; {INSTALL_HINT}").into())
    }
}
