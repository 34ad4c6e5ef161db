//! Answers the operator's subcommands `services`, `explain` and `verify`.

use component::Causes;
use component::console::{Request, UnknownSubcommand};
use component::report::{Report, Table};

use super::explain::{self, Explainer};
use super::sync::RuleSyncer;
use crate::dataplane::{self, Difference, Kernel};
use crate::model::Store;

/// Why a request has no answer. The operator sees only its `Display` text, so that includes the causes.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error(
        "the proxy has not heard from the API server since it started, and has left the rules alone"
    )]
    NotSynced,
    #[error("the proxy is stopping")]
    Stopping,
    #[error(transparent)]
    UnknownSubcommand(#[from] UnknownSubcommand),
    #[error(transparent)]
    Explain(#[from] explain::Error),
    #[error("{}", Causes(.0))]
    Verify(dataplane::Error),
}

pub(super) fn answer(
    request: &Request,
    store: &Store,
    syncer: &RuleSyncer<Kernel>,
) -> Result<Report, RequestError> {
    if !store.has_synced() {
        return Err(RequestError::NotSynced);
    }
    let explainer = Explainer {
        store,
        local_node: syncer.local_node(),
        failures: syncer.failures().collect(),
    };
    match request.subcommand.as_str() {
        "services" => Ok(explainer.services()),
        "explain" => Ok(explainer.explain(&request.argument)?),
        "verify" => syncer
            .differences()
            .map(verify_report)
            .map_err(RequestError::Verify),
        other => Err(UnknownSubcommand(other.to_owned()).into()),
    }
}

fn verify_report(differences: Vec<Difference>) -> Report {
    let summary = match differences.len() {
        0 => "The kernel holds what it should.".to_owned(),
        count => format!(
            "The kernel differs in {count} places. A restart of the proxy writes everything again."
        ),
    };
    let is_ok = differences.is_empty();
    let rows = differences.into_iter().map(|difference| {
        [
            difference.location,
            difference.entry,
            difference.kind.to_string(),
        ]
    });
    Report {
        is_ok,
        summary,
        tables: vec![Table::new("differences", ["place", "entry", "fault"], rows)],
    }
}
