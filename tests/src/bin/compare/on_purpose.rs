//! The differences that `on_purpose.yaml` lists.

use blackbox::{ObjectExt, Value, yaml};
use regex::Regex;

use crate::facts::Difference;

/// The placeholder for a fact that one side lacks.
pub(crate) const ABSENT: &str = "(absent)";

struct Rule {
    fact: Regex,
    ours: Regex,
    upstream: Regex,
    when: Regex,
    diverges: bool,
    /// The entry's description of our behaviour.
    entry: String,
}

pub(crate) struct KnownDifferences(Vec<Rule>);

pub(crate) enum Classification {
    Unlisted(Vec<Difference>),
    /// A known difference has occurred that may cause any number of others, so the case cannot be compared further. The
    /// text names the entry and the fact.
    Diverged(String),
}

impl KnownDifferences {
    pub(crate) fn new() -> Self {
        let pattern =
            |text: &Value| Regex::new(&format!("(?s){}", text.text())).expect("a pattern");
        let entries = yaml(include_str!("on_purpose.yaml"));
        let rules = entries
            .items()
            .iter()
            .flat_map(|entry| entry["shows"].items().iter().map(move |rule| (entry, rule)))
            .map(|(entry, rule)| Rule {
                entry: entry["ours"].text().to_owned(),
                fact: pattern(&rule["fact"]),
                ours: pattern(&rule["ours"]),
                upstream: pattern(&rule["upstream"]),
                when: pattern(&rule["when"]),
                diverges: rule["partsWays"] == true,
            });
        Self(rules.collect())
    }

    /// Drops the known differences. `transcript` is the pod's manifest, its steps so far, and its phase on upstream's
    /// node.
    pub(crate) fn classify(
        &self,
        transcript: &str,
        differences: Vec<Difference>,
    ) -> Classification {
        let mut unlisted = Vec::new();
        for difference in differences {
            let mut rules = self
                .0
                .iter()
                .filter(|rule| rule.covers(&difference, transcript))
                .peekable();
            if rules.peek().is_none() {
                unlisted.push(difference.clone());
            } else if let Some(rule) = rules.find(|rule| rule.diverges) {
                return Classification::Diverged(format!("{} ({})", rule.entry, difference.kind()));
            }
        }
        Classification::Unlisted(unlisted)
    }
}

impl Rule {
    fn covers(&self, difference: &Difference, transcript: &str) -> bool {
        self.fact.is_match(&difference.path)
            && self
                .ours
                .is_match(difference.ours.as_deref().unwrap_or(ABSENT))
            && self
                .upstream
                .is_match(difference.upstream.as_deref().unwrap_or(ABSENT))
            && self.when.is_match(transcript)
    }
}
