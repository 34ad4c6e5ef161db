use std::process::ExitCode;

fn main() -> ExitCode {
    match kubelet_rs::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("kubelet-rs: {}", component::Causes(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}
