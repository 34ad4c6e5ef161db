//! Runs steps in order, and undoes them in reverse if one fails or the user interrupts.

use std::io::Write;

use anyhow::{Context, Error, Result, anyhow};
use component::Causes;
use tokio::signal::unix::{SignalKind, signal};

use super::say;
use super::step::Step;

pub(super) enum Outcome {
    Done,
    Undone(Error),
    /// Undoing has failed too.
    Stuck(Error),
}

pub(super) fn print(steps: &[Step]) {
    let mut text =
        "\nThese steps would run. If one failed, those before it would be undone.\n\n".to_owned();
    for (number, step) in (1..).zip(steps) {
        text += &format!("{number:2}. {step}\n");
        if let Step::Write(_, content) = step {
            text.extend(content.lines().map(|line| format!("      {line}\n")));
        }
    }
    // A closed pipe, as with `| head`, is not an error.
    write!(std::io::stdout(), "{text}").ok();
}

pub(super) async fn run(steps: Vec<Step>) -> Result<Outcome> {
    // These stay caught while steps are undone. A hang-up is a lost SSH connection.
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut terminate = signal(SignalKind::terminate())?;
    let mut hang_up = signal(SignalKind::hangup())?;
    let mut undo = Vec::new();
    let apply_all = async {
        for step in &steps {
            let applied = step.apply(&mut undo).await;
            applied.with_context(|| format!("cannot {step}"))?;
        }
        Ok(())
    };
    let outcome = tokio::select! {
        outcome = apply_all => outcome,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("terminated")),
        _ = hang_up.recv() => Err(anyhow!("the terminal has gone")),
    };
    let Err(error) = outcome else {
        for step in &undo {
            if let Step::Restore(backup) = step {
                backup.discard();
            }
        }
        return Ok(Outcome::Done);
    };
    Ok(if undo_all(undo).await {
        Outcome::Undone(error)
    } else {
        Outcome::Stuck(error)
    })
}

/// Goes on after a failure, since the step that matters most, starting the old kubelet, comes late.
async fn undo_all(undo: Vec<Step>) -> bool {
    let mut is_complete = true;
    for step in undo.into_iter().rev().chain([Step::Reload]) {
        if let Err(error) = step.apply(&mut Vec::new()).await {
            say(format!("cannot {step}: {}", Causes(error.as_ref())));
            is_complete = false;
        }
    }
    is_complete
}
