//! What helps a newcomer or an operator: the examples, the daemons' own answers, the dashboard and the alerts.

mod monitoring;
mod pods;
mod services;
mod tour;

use blackbox::{Node, Value, View, wait_for};

/// Asks until the summary has all of the words and the exit code says that something is wrong.
#[track_caller]
fn until_named(node: &Node, command: &str, words: &[&str]) -> Value {
    let mut last = Value::Null;
    wait_for(&format!("`{command}` to say {words:?}"), || {
        let (code, answer) = node.ask(command);
        if answer["summary"] != last["summary"] {
            println!("{command}: {}", answer["summary"]);
        }
        last = answer.clone();
        (code == 1
            && words
                .iter()
                .all(|word| answer["summary"].text().contains(word)))
        .then_some(answer)
    })
}
