//! The fuzz entry points of our own parsers. Each has its seed corpus in `inputs/NAME`.

use kubelet_rs::fuzzing::{cgroup_files, checkpoints, durations, expansion, log_lines, quantities};
use proxy_rs::fuzzing::netlink_replies;

/// Parses the input, and panics if an invariant is broken.
pub type FuzzTarget = fn(&[u8]);

pub const PARSERS: [(&str, FuzzTarget); 7] = [
    ("cgroup_files", cgroup_files),
    ("checkpoints", checkpoints),
    ("durations", durations),
    ("expansion", expansion),
    ("log_lines", log_lines),
    ("netlink_replies", netlink_replies),
    ("quantities", quantities),
];

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    const ROUNDS: usize = 2000;
    /// Inputs get one more mutation after this many rounds.
    const ROUNDS_PER_MUTATION: usize = 400;
    const MAX_MUTATED_BYTES: usize = 8;

    fn mutate(input: &mut Vec<u8>, random: &mut fastrand::Rng) {
        let start = random.usize(..=input.len());
        let range = start..random.usize(start..=input.len().min(start + MAX_MUTATED_BYTES));
        let replacement = match random.u8(..4) {
            0 => Vec::new(),
            1 => input[range.clone()].repeat(3),
            2 => random.u64(..).to_string().into_bytes(),
            _ => range.clone().map(|_| random.u8(..)).collect(),
        };
        input.splice(range, replacement);
    }

    #[test]
    fn no_parser_panics_on_mutations_of_its_corpus() {
        let mut random = fastrand::Rng::with_seed(1);
        for (name, target) in PARSERS {
            let files = fs::read_dir(format!("inputs/{name}")).unwrap();
            let mut corpus: Vec<_> = files
                .map(|file| fs::read(file.unwrap().path()).unwrap())
                .collect();
            corpus.sort();
            for round in 0..ROUNDS {
                let mut input = corpus[round % corpus.len()].clone();
                (0..round / ROUNDS_PER_MUTATION).for_each(|_| mutate(&mut input, &mut random));
                let passed = std::panic::catch_unwind(|| target(&input)).is_ok();
                assert!(passed, "{name} on {}", input.escape_ascii());
            }
        }
    }
}
