//! What helps a newcomer or an operator: the examples, the daemons' own answers, the dashboard and the alerts.

mod monitoring;
mod pods;
mod services;
mod tour;

use blackbox::{Node, ObjectExt, Value, wait_for};

/// Repeats the command until it exits with 1 and its summary contains all of the words.
#[track_caller]
fn until_explained(node: &Node, command: &str, words: &[&str]) -> Value {
    let mut last = Value::Null;
    wait_for(&format!("`{command}` to say {words:?}"), || {
        let (code, answer) = node.run_json(command);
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
