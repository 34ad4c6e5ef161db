use std::process::ExitCode;

fn main() -> ExitCode {
    match proxy_rs::run() {
        Ok(code) => code,
        Err(error) => {
            eprintln!("proxy-rs: {}", component::Causes(error.as_ref()));
            ExitCode::from(2)
        }
    }
}
