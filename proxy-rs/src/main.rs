use std::process::ExitCode;

/// 1 is for a report that has found a problem.
const ERROR_EXIT_CODE: u8 = 2;

fn main() -> ExitCode {
    match proxy_rs::run() {
        Ok(code) => code,
        Err(error) => {
            eprintln!("proxy-rs: {}", component::Causes(error.as_ref()));
            ExitCode::from(ERROR_EXIT_CODE)
        }
    }
}
