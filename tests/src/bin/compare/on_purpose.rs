//! The differences that `on_purpose.yaml` lists.

use blackbox::{Value, View, yaml};
use regex::Regex;

use crate::facts::Difference;

/// How a fact that a side lacks is written.
pub(crate) const ABSENT: &str = "(absent)";

struct Rule {
    fact: Regex,
    ours: Regex,
    upstream: Regex,
    when: Regex,
    parts_ways: bool,
    /// The entry's words for what we do.
    entry: String,
}

pub(crate) struct OnPurpose(Vec<Rule>);

pub(crate) enum Judgement {
    Unlisted(Vec<Difference>),
    /// The two pods now differ on purpose in a way that all else may follow from.
    /// It names the entry, and the fact that showed it.
    PartedWays(String),
}

impl OnPurpose {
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
                parts_ways: rule["partsWays"] == true,
            });
        Self(rules.collect())
    }

    /// `story` is the pod's manifest, its steps so far, and its phase on upstream's node.
    pub(crate) fn judge(&self, story: &str, differences: Vec<Difference>) -> Judgement {
        let mut unlisted = Vec::new();
        for difference in differences {
            let mut rules = self
                .0
                .iter()
                .filter(|rule| rule.covers(&difference, story))
                .peekable();
            if rules.peek().is_none() {
                unlisted.push(difference.clone());
            } else if let Some(rule) = rules.find(|rule| rule.parts_ways) {
                return Judgement::PartedWays(format!("{} ({})", rule.entry, difference.kind()));
            }
        }
        Judgement::Unlisted(unlisted)
    }
}

impl Rule {
    fn covers(&self, difference: &Difference, story: &str) -> bool {
        self.fact.is_match(&difference.path)
            && self
                .ours
                .is_match(difference.ours.as_deref().unwrap_or(ABSENT))
            && self
                .upstream
                .is_match(difference.upstream.as_deref().unwrap_or(ABSENT))
            && self.when.is_match(story)
    }
}
