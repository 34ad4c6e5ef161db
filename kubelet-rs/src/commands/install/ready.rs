//! Waits for a switch to succeed, and gives up early enough that the old kubelet is back before the node is NotReady.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use component::features::VERSION_SUFFIX;
use component::{Api, Causes};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::coordination::v1::Lease;
use k8s_openapi::api::core::v1::Node;

use super::say;
use crate::commands::k3s::K3s;
use crate::commands::layout::Layout;
use crate::commands::running_kubelet;
use crate::commands::unit::Unit;
use crate::explain::SOCKET_PATH;
use crate::node::{LEASE_NAMESPACE, READY_CONDITION};
use crate::spec::api_values::ConditionStatus;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(90);
/// k3s imports its image archives before it starts a kubelet. That can take minutes, and going back would repeat it.
const K3S_START_TIMEOUT: Duration = Duration::from_secs(15 * 60);
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
/// What the daemon gets to renew an old lease, once the API server answers. On a k3s server that has restarted too.
const MIN_LEASE_RENEWAL_TIME: Duration = Duration::from_secs(15);

/// How long the node has to get Ready.
pub(super) fn timeout() -> Result<Duration> {
    match std::env::var("READY_WITHIN") {
        Ok(text) if !text.is_empty() => match text.trim_end_matches('s').parse() {
            Ok(seconds) => Ok(Duration::from_secs(seconds)),
            Err(_) => bail!("READY_WITHIN is {text:?}, which is not a number of seconds"),
        },
        _ => Ok(DEFAULT_TIMEOUT),
    }
}

enum Progress {
    Done,
    /// Says what is still missing.
    Waiting(String),
}

pub(super) async fn await_lock(unit: &str) -> Result<()> {
    watch_unit(unit, timeout()?.max(K3S_START_TIMEOUT), async |unit| {
        let k3s = K3s { unit };
        match k3s.waits_for_our_lock()? {
            Some(true) => Ok(Progress::Done),
            Some(false) => bail!(k3s.missing_lock_message()),
            None => Ok(Progress::Waiting("k3s has not started its kubelet".into())),
        }
    })
    .await
}

pub(super) async fn await_ready(unit: &str) -> Result<()> {
    let mut target = None;
    let mut first_answer_at = None;
    watch_unit(unit, timeout()?, async |unit| {
        let observe = async {
            let target = match &mut target {
                Some(target) => target,
                none => none.insert(Target::find().await?),
            };
            target.observe(&unit).await
        };
        let observed = tokio::time::timeout(REQUEST_TIMEOUT, observe).await;
        let observed = match observed.unwrap_or(Err(anyhow!("the API server does not answer"))) {
            Ok(observed) => observed,
            Err(error) => return Ok(Progress::Waiting(Causes(error.as_ref()).to_string())),
        };
        let answered_for = first_answer_at.get_or_insert_with(Instant::now).elapsed();
        match observed.missing {
            None => Ok(Progress::Done),
            Some(missing) if observed.is_lease_old && answered_for > MIN_LEASE_RENEWAL_TIME => {
                bail!("{missing}, and the node's lease is about to run out")
            }
            Some(missing) => Ok(Progress::Waiting(missing)),
        }
    })
    .await
}

/// Polls until `check` is done. If that fails, or the unit does, it shows the end of the unit's log.
async fn watch_unit(
    name: &str,
    timeout: Duration,
    check: impl AsyncFnMut(Unit) -> Result<Progress>,
) -> Result<()> {
    let outcome = poll(name, timeout, check).await;
    if outcome.is_err() {
        let mut journalctl = Command::new("journalctl");
        journalctl.args(["--lines=10", "--output=cat", "--unit", name]);
        journalctl.stdout(std::io::stderr()).status().ok();
    }
    outcome
}

async fn poll(
    name: &str,
    timeout: Duration,
    mut check: impl AsyncFnMut(Unit) -> Result<Progress>,
) -> Result<()> {
    let began_at = Instant::now();
    let mut first_run = None;
    let mut last_message = String::new();
    loop {
        let unit = Unit::show(name)?;
        let has_restarted = unit
            .invocation_id()
            .is_some_and(|run| *first_run.get_or_insert(run.to_owned()) != run);
        ensure!(!unit.has_crashed() && !has_restarted, "{name} has exited");
        let Progress::Waiting(message) = check(unit).await? else {
            return Ok(());
        };
        ensure!(began_at.elapsed() < timeout, "after {timeout:?}, {message}");
        if message != last_message {
            say(format!("waiting: {message}"));
            last_message = message;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

/// The Node to watch.
struct Target {
    node_name: String,
    /// `None` on a standalone node.
    client: Option<kube::Client>,
}

struct Observation {
    /// Why the node does not count as Ready on the new daemon yet.
    missing: Option<String>,
    is_lease_old: bool,
}

impl Target {
    async fn find() -> Result<Self> {
        let config = running_kubelet::config(&Layout::detect()?.kubelet_flags()?)?;
        Ok(Self {
            client: running_kubelet::client(&config).await?,
            node_name: config.node_name,
        })
    }

    async fn observe(&self, unit: &Unit) -> Result<Observation> {
        // The daemon opens this socket once the runtime has answered, and all that could stop its start has passed.
        let has_started =
            unit.is_active() && tokio::net::UnixStream::connect(SOCKET_PATH).await.is_ok();
        let not_started = (!has_started).then(|| "it has not started".to_owned());
        let Some(client) = &self.client else {
            return Ok(Observation {
                missing: not_started,
                is_lease_old: false,
            });
        };
        let node = Api::<Node>::all(client.clone()).get(&self.node_name).await;
        let node = node.context("cannot read the Node")?;
        let leases = Api::<Lease>::namespaced(client.clone(), LEASE_NAMESPACE);
        let lease = leases.get_opt(&self.node_name).await;
        let lease = lease.context("cannot read the Lease")?;
        Ok(Observation {
            missing: not_started.or_else(|| why_not_ready(node, unit.started_at_second())),
            is_lease_old: is_old(lease, Timestamp::now()),
        })
    }
}

fn why_not_ready(node: Node, since_second: i64) -> Option<String> {
    let status = node.status.unwrap_or_default();
    let mut conditions = status.conditions.into_iter().flatten();
    let ready = conditions.find(|condition| condition.type_ == READY_CONDITION);
    let ready = ready.unwrap_or_default();
    let version = status.node_info.map(|info| info.kubelet_version);
    let heartbeat_at = ready.last_heartbeat_time.map(|time| time.0.as_second());
    let is_ours = version.is_some_and(|version| version.ends_with(VERSION_SUFFIX));
    if !is_ours || heartbeat_at < Some(since_second) {
        return Some("it has not posted the node's status yet".to_owned());
    }
    let message = ready.message.unwrap_or_default();
    (!ConditionStatus::is_true(&ready.status)).then(|| format!("the node is not Ready: {message}"))
}

/// By default a lease lasts 40 s, and the node is NotReady 50 s after its last renewal. Giving up at 30 s leaves the old
/// kubelet 20 s to come back. The renewal time is by this node's own clock. A node that has just joined may have no
/// lease yet, and so no time to spare.
fn is_old(lease: Option<Lease>, now: Timestamp) -> bool {
    let renewal = lease.and_then(|lease| lease.spec).and_then(|spec| {
        let duration = SignedDuration::from_secs(spec.lease_duration_seconds?.into());
        Some((spec.renew_time?.0, duration))
    });
    renewal.is_none_or(|(renewed_at, duration)| now.duration_since(renewed_at) > duration / 4 * 3)
}
