//! The parsers that we wrote. Each has its first inputs in `inputs/NAME`.

use kubelet_rs::fuzzing::{cgroup_files, checkpoints, durations, expansion, log_lines, quantities};
use proxy_rs::fuzzing::netlink_replies;

pub type Check = fn(&[u8]);

pub const PARSERS: [(&str, Check); 7] = [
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

    fn mutate(input: &mut Vec<u8>, random: &mut fastrand::Rng) {
        let start = random.usize(..=input.len());
        let span = start..random.usize(start..=input.len().min(start + 8));
        let replacement = match random.u8(..4) {
            0 => Vec::new(),
            1 => input[span.clone()].repeat(3),
            2 => random.u64(..).to_string().into_bytes(),
            _ => span.clone().map(|_| random.u8(..)).collect(),
        };
        input.splice(span, replacement);
    }

    #[test]
    fn every_parser_holds_on_seeded_changes_to_its_examples() {
        let mut random = fastrand::Rng::with_seed(1);
        for (name, check) in PARSERS {
            let files = fs::read_dir(format!("inputs/{name}")).unwrap();
            let mut examples: Vec<_> = files
                .map(|file| fs::read(file.unwrap().path()).unwrap())
                .collect();
            examples.sort();
            for round in 0..2000 {
                let mut input = examples[round % examples.len()].clone();
                (0..round / 400).for_each(|_| mutate(&mut input, &mut random));
                let held = std::panic::catch_unwind(|| check(&input)).is_ok();
                assert!(held, "{name} on {}", input.escape_ascii());
            }
        }
    }
}
