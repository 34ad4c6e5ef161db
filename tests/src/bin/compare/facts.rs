//! Facts about a pod, as paths with values. Names and IDs that differ between the two sides are replaced by
//! placeholders.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::LazyLock;

use blackbox::{ObjectExt, Value};
use regex::Regex;

pub(crate) type Facts = BTreeMap<String, String>;

/// A list whose items all have one of these fields is compared by that field, whatever its order.
const LIST_MERGE_KEYS: [&str; 5] = ["container_path", "page_size", "key", "type", "name"];

/// Patterns for values that differ between any two runs, each with its placeholder.
static VOLATILE_PATTERNS: LazyLock<Vec<(Regex, &str)>> = LazyLock::new(|| {
    let patterns = [
        (r"eyJ[\w-]+\.[\w-]+\.[\w-]+", "TOKEN"),
        (r"(sha256:)?[0-9a-f]{64}", "${1}ID"),
        (r"[0-9a-f]{8}([-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}", "UID"),
        (r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z", "TIME"),
        (r"\.\.\d{4}(_\d\d){5}\.\w+", "..TIME"),
        (r"kube-api-access-\w{5}", "kube-api-access"),
        (r"(containers/[\w-]+/)[0-9a-f]{8}\b", "${1}RANDOM"),
        (r"10\.244\.\d+\.\d+|fd00:244:[0-9a-f:]+[0-9a-f]", "POD_IP"),
        (r"10\.96\.\d+\.\d+", "SERVICE_IP"),
        (r"used: \d+", "used: SOME"),
        (
            r" in [\dm.]+s \([\dm.]+s including",
            " in TIME (TIME including",
        ),
    ];
    patterns
        .map(|(pattern, word)| (Regex::new(pattern).expect("a pattern"), word))
        .into()
});

pub(crate) struct FactCollector<'a> {
    /// The side's namespace, node name and addresses, each with its placeholder.
    names: &'a [(String, &'static str)],
    pub(crate) facts: Facts,
}

impl<'a> FactCollector<'a> {
    pub(crate) fn new(names: &'a [(String, &'static str)]) -> Self {
        Self {
            names,
            facts: Facts::new(),
        }
    }

    fn normalize(&self, text: &str) -> String {
        let text = self
            .names
            .iter()
            .fold(text.to_owned(), |text, (name, word)| {
                text.replace(name, word)
            });
        // Cached, since most texts repeat in every pod and regular expressions are slow in a debug build.
        thread_local!(static CACHE: RefCell<HashMap<String, String>> = RefCell::default());
        let replace = |text: &String| {
            VOLATILE_PATTERNS
                .iter()
                .fold(text.clone(), |text, (pattern, word)| {
                    pattern.replace_all(&text, *word).into_owned()
                })
        };
        CACHE.with_borrow_mut(|known| known.entry(text).or_insert_with_key(replace).clone())
    }

    /// Adds a fact. A path that is added several times keeps all its distinct values, sorted.
    pub(crate) fn add(&mut self, path: &str, value: &str) {
        const SEPARATOR: &str = " | ";
        let path = self.normalize(path);
        let value = self.normalize(value);
        let known = self.facts.remove(&path);
        let mut values: BTreeSet<_> = known
            .iter()
            .flat_map(|known| known.split(SEPARATOR))
            .collect();
        values.insert(&value);
        self.facts
            .insert(path, Vec::from_iter(values).join(SEPARATOR));
    }

    /// Adds each leaf. An empty map or list is the same as none.
    pub(crate) fn add_tree(&mut self, path: &str, value: &Value) {
        match value {
            Value::Null => {}
            Value::String(text) => self.add(path, &canonical(text)),
            // Upstream builds the DNS options from a map, so their order is random.
            Value::Array(items) if path.ends_with("dns_config.options") => {
                items.iter().for_each(|item| self.add_tree(path, item))
            }
            Value::Object(fields) => {
                fields
                    .iter()
                    .for_each(|(name, field)| self.add_tree(&format!("{path}.{name}"), field));
            }
            Value::Array(items) => {
                let key = LIST_MERGE_KEYS
                    .iter()
                    .find(|key| items.iter().all(|item| item[key].is_string()));
                for (index, item) in items.iter().enumerate() {
                    let name =
                        key.map_or_else(|| index.to_string(), |key| item[key].text().to_owned());
                    self.add_tree(&format!("{path}[{name}]"), item);
                }
            }
            plain => self.add(path, &plain.to_string()),
        }
    }
}

/// Reformats JSON text, so that field order and white space make no difference. Other text is left as it is.
pub(crate) fn canonical(text: &str) -> String {
    match serde_json::from_str::<Value>(text) {
        Ok(json) if json.is_object() || json.is_array() => json.to_string(),
        _ => text.to_owned(),
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Difference {
    pub(crate) path: String,
    pub(crate) ours: Option<String>,
    pub(crate) upstream: Option<String>,
}

impl Difference {
    /// A key that groups the same difference across pods, containers and volumes.
    pub(crate) fn kind(&self) -> String {
        static NAMES: LazyLock<Regex> = LazyLock::new(|| {
            Regex::new(r"\b(case-\d+|v\d+|main|second|sidecar|init|job|debugger)\b")
                .expect("a pattern")
        });
        // Events with the same reason are told apart by their messages.
        let messages = [&self.ours, &self.upstream]
            .into_iter()
            .flatten()
            .filter(|_| self.path.starts_with("event"));
        let text = messages.fold(self.path.clone(), |text, message| text + message);
        NAMES.replace_all(&text, "*").into_owned()
    }
}

/// Lists the facts that differ. A subtree that only one side has counts as one difference.
pub(crate) fn differences(ours: &Facts, upstream: &Facts) -> Vec<Difference> {
    let paths: BTreeSet<_> = ours.keys().chain(upstream.keys()).collect();
    let mut found: Vec<Difference> = Vec::new();
    for path in paths {
        let our_value = ours.get(path);
        let upstream_value = upstream.get(path);
        let difference = match (our_value, upstream_value) {
            _ if our_value == upstream_value => continue,
            (Some(_), Some(_)) => path.as_str(),
            (Some(_), None) => first_absent_branch(path, upstream),
            (None, _) => first_absent_branch(path, ours),
        };
        if found.last().is_none_or(|last| last.path != *difference) {
            found.push(Difference {
                path: difference.into(),
                ours: our_value.cloned(),
                upstream: upstream_value.cloned(),
            });
        }
    }
    found
}

fn first_absent_branch<'a>(path: &'a str, facts: &Facts) -> &'a str {
    let is_absent = |branch: &&str| {
        let mut later = facts.range(branch.to_string()..);
        later
            .next()
            .is_none_or(|(known, _)| !known.starts_with(*branch))
    };
    let ends = path
        .match_indices([']', '/'])
        .map(|(index, _)| &path[..=index]);
    ends.into_iter().find(is_absent).unwrap_or(path)
}
