use std::process::ExitCode;

fn main() -> ExitCode {
    match proxy_rs::run() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("proxy-rs: {}", component::Causes(error.as_ref()));
            ExitCode::FAILURE
        }
    }
}
