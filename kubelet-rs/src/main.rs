use std::process::ExitCode;

fn main() -> ExitCode {
    match kubelet_rs::run() {
        Ok(code) => code,
        Err(error) => {
            eprintln!("kubelet-rs: {}", component::Causes(error.as_ref()));
            ExitCode::from(2)
        }
    }
}
