//! The kubelet's two iptables chains. `KUBE-IPTABLES-HINT` shows other components which iptables backend the node
//! uses, and `KUBE-FIREWALL` blocks outside traffic to loopback addresses.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::last_error::LastError;

const SYNC_PERIOD: Duration = Duration::from_secs(60);
/// Covers all the commands of one sync. A command that is still running then is killed.
const SYNC_TIMEOUT: Duration = Duration::from_secs(60);
const HINT_CHAIN: &str = "KUBE-IPTABLES-HINT";

const FIREWALL_CHAIN: &str = "KUBE-FIREWALL";
/// How long each command waits for the xtables lock.
const LOCK_TIMEOUT_SECONDS: &str = "5";

/// kube-proxy's iptables mode sets `route_localnet`, which would expose loopback listeners to other hosts.
const BLOCK_LOCALNET_RULE: [&str; 17] = [
    FIREWALL_CHAIN,
    "-m",
    "comment",
    "--comment",
    "block incoming localnet connections",
    "--dst",
    "127.0.0.0/8",
    "!",
    "--src",
    "127.0.0.0/8",
    "-m",
    "conntrack",
    "!",
    "--ctstate",
    "RELATED,ESTABLISHED,DNAT",
    "-j",
    "DROP",
];

/// Each rule with the option that adds it.
const RULES: [(&str, &[&str]); 3] = [
    ("-A", &BLOCK_LOCALNET_RULE),
    ("-I", &["INPUT", "-j", FIREWALL_CHAIN]),
    ("-I", &["OUTPUT", "-j", FIREWALL_CHAIN]),
];

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Command(#[from] io::Error),
    #[error("iptables refused the rule {}", .0.join(" "))]
    RuleRefused(&'static [&'static str]),
}

/// Creates the chains, and restores them after a flush of the firewall.
pub(crate) async fn sync_chains() {
    let mut last_error = LastError::default();
    loop {
        let outcome = tokio::time::timeout(SYNC_TIMEOUT, ensure_chains())
            .await
            .unwrap_or_else(|elapsed| Err(Error::Command(elapsed.into())));
        if let Some(error) = last_error.update(outcome.err()) {
            tracing::warn!(%error, "makeIPTablesUtilChains: cannot make the chains");
        }
        tokio::time::sleep(SYNC_PERIOD).await;
    }
}

async fn ensure_chains() -> Result<(), Error> {
    // The exit status of `-N` is ignored, because it fails if the chain already exists.
    if !all_rules_exist().await.unwrap_or(false) {
        run("iptables", &["-t", "mangle", "-N", HINT_CHAIN]).await?;
        run("iptables", &["-N", FIREWALL_CHAIN]).await?;
        for (add_option, rule) in RULES {
            let exists = run("iptables", &[&["-C"], rule].concat()).await?;
            if !exists && !run("iptables", &[&[add_option], rule].concat()).await? {
                return Err(Error::RuleRefused(rule));
            }
        }
    }
    run("ip6tables", &["-t", "mangle", "-N", HINT_CHAIN]).await?;
    Ok(())
}

/// Checks everything with one process, because starting processes is a large part of an idle kubelet's CPU use.
async fn all_rules_exist() -> io::Result<bool> {
    let checks = RULES
        .map(|(_, rule)| format!("-C \"{}\"\n", rule.join("\" \"")))
        .concat();
    let script = format!("*filter\n{checks}COMMIT\n*mangle\n-S {HINT_CHAIN}\nCOMMIT\n");
    let mut command = Command::new("iptables-restore");
    command
        .args(["-w", LOCK_TIMEOUT_SECONDS, "--noflush"])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .kill_on_drop(true);
    let mut child = command.spawn()?;
    if let Some(mut input) = child.stdin.take() {
        input.write_all(script.as_bytes()).await?;
    }
    Ok(child.wait().await?.success())
}

/// Returns whether the command succeeded.
async fn run(program: &str, arguments: &[&str]) -> io::Result<bool> {
    Ok(Command::new(program)
        .args(["-w", LOCK_TIMEOUT_SECONDS])
        .args(arguments)
        .kill_on_drop(true)
        .output()
        .await?
        .status
        .success())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_logged_if_its_cause_is_new_or_it_follows_a_success() {
        let failure = |kind: io::ErrorKind| Err(Error::Command(kind.into()));
        let mut last_error = LastError::default();
        let mut is_logged = |outcome: Result<(), Error>| last_error.update(outcome.err()).is_some();
        assert!(is_logged(failure(io::ErrorKind::NotFound)));
        assert!(!is_logged(failure(io::ErrorKind::NotFound)));
        assert!(is_logged(failure(io::ErrorKind::TimedOut)));
        assert!(!is_logged(Ok(())));
        assert!(is_logged(failure(io::ErrorKind::TimedOut)));
    }
}
