//! Checks that this build can stand in for the node's release of Kubernetes, beside the cluster's API server.

use std::time::Duration;

use component::features::Release;
use component::report::{Finding, Outcome};
use component::skew;

use crate::commands::installed_release::InstalledRelease;
use crate::commands::running_kubelet;
use crate::config::Config;

const SUBJECT: &str = "release";
const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// How many minor versions a kubelet may be behind the API server.
const MAX_SKEW: u32 = 3;

/// An older one is no obstacle: the switch is then an upgrade of the kubelet.
pub(in crate::commands) fn check_installed(installed: &InstalledRelease) -> Finding {
    let message = format!("{installed}, and {}", known_releases());
    let outcome = match Release::from_minor(installed.minor) {
        Some(_) => Outcome::Ok,
        None if installed.minor < Release::OLDEST.minor() => Outcome::Note,
        None => Outcome::Blocks,
    };
    outcome.finding(SUBJECT, message)
}

/// An API server that is out of reach is reported by the check of the pods.
pub(super) async fn check_skew(config: &Config) -> Finding {
    let ask = async {
        let client = running_kubelet::client(config).await.ok()??;
        skew::api_server_minor(&client).await.ok()?
    };
    let minor = tokio::time::timeout(REQUEST_TIMEOUT, ask).await;
    let (outcome, message) = judge_skew(config.requested_release, minor.ok().flatten());
    outcome.finding(SUBJECT, message)
}

fn judge_skew(requested: Release, api_server_minor: Option<u32>) -> (Outcome, String) {
    let Some(minor) = api_server_minor else {
        return (
            Outcome::Ok,
            format!("it will run as Kubernetes {requested}"),
        );
    };
    let allowed = skew::allowed_release(requested, minor);
    let (outcome, consequence) = if minor < allowed.minor() {
        (
            Outcome::Blocks,
            format!("a kubelet may not be ahead of it: {}", known_releases()),
        )
    } else if minor > allowed.minor() + MAX_SKEW {
        (
            Outcome::Blocks,
            format!("{allowed} is more than {MAX_SKEW} releases behind it"),
        )
    } else if allowed < requested {
        (
            Outcome::Note,
            format!(
                "until it restarts after an upgrade of that, kubelet-rs will run as {allowed} and not as {requested}"
            ),
        )
    } else {
        (Outcome::Ok, format!("kubelet-rs will run as {allowed}"))
    };
    (
        outcome,
        format!("the API server is Kubernetes 1.{minor}, and {consequence}"),
    )
}

fn known_releases() -> String {
    format!(
        "this build knows {} to {}",
        Release::OLDEST,
        Release::NEWEST
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_api_server_may_be_up_to_three_releases_newer_and_never_older() {
        let outcomes = [33, 34, 35, 38, 39].map(|minor| judge_skew(Release::V1_35, Some(minor)).0);
        assert_eq!(
            outcomes,
            [
                Outcome::Blocks,
                Outcome::Note,
                Outcome::Ok,
                Outcome::Ok,
                Outcome::Blocks
            ]
        );
    }
}
