use std::process::ExitCode;

/// The exit code when a command fails with an error.
const EXIT_ERROR: u8 = 2;

fn main() -> ExitCode {
    match kubelet_rs::run() {
        Ok(code) => code,
        Err(error) => {
            eprintln!("kubelet-rs: {}", component::Causes(error.as_ref()));
            ExitCode::from(EXIT_ERROR)
        }
    }
}
