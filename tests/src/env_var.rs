//! Numeric settings that an environment variable can override, as `make soak` does.

#[track_caller]
pub fn env_number(variable: &str, default: u64) -> u64 {
    let Ok(value) = std::env::var(variable) else {
        return default;
    };
    match value.parse() {
        Ok(number) => number,
        Err(error) => panic!("{variable}={value} is not a whole number: {error}"),
    }
}
