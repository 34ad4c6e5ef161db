//! The two chains that a kubelet owns: a hint at which iptables back end is in use, and a guard on loopback addresses.

use std::io;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::process::Command;

const CHECK_PERIOD: Duration = Duration::from_secs(60);
/// For all the programs of one check. One that is still running then is killed.
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);
const HINT: &str = "KUBE-IPTABLES-HINT";

/// kube-proxy's iptables mode sets `route_localnet`, which would let neighbours reach what listens on loopback.
const LOOPBACK_GUARD: [&str; 17] = [
    "KUBE-FIREWALL",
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

const RULES: [(&str, &[&str]); 3] = [
    ("-A", &LOOPBACK_GUARD),
    ("-I", &["INPUT", "-j", LOOPBACK_GUARD[0]]),
    ("-I", &["OUTPUT", "-j", LOOPBACK_GUARD[0]]),
];

/// Puts them back whenever someone has flushed the firewall.
pub(crate) async fn keep_chains() {
    let mut has_complained = false;
    loop {
        let outcome = tokio::time::timeout(CHECK_TIMEOUT, ensure_chains()).await;
        if let Err(error) = outcome.unwrap_or_else(|late| Err(late.into()))
            && !std::mem::replace(&mut has_complained, true)
        {
            tracing::warn!(%error, "makeIPTablesUtilChains: cannot make the chains");
        }
        tokio::time::sleep(CHECK_PERIOD).await;
    }
}

async fn ensure_chains() -> io::Result<()> {
    // Making a chain fails if it is there, and that is as good.
    if !is_all_there().await.unwrap_or(false) {
        run("iptables", &["-t", "mangle", "-N", HINT]).await?;
        run("iptables", &["-N", LOOPBACK_GUARD[0]]).await?;
        for (verb, rule) in RULES {
            if !run("iptables", &[&["-C"], rule].concat()).await?
                && !run("iptables", &[&[verb], rule].concat()).await?
            {
                return Err(io::Error::other(format!(
                    "iptables refused the rule {}",
                    rule.join(" ")
                )));
            }
        }
    }
    run("ip6tables", &["-t", "mangle", "-N", HINT])
        .await
        .map(drop)
}

/// In one process, since starting one is much of what an idle kubelet costs.
async fn is_all_there() -> io::Result<bool> {
    let checks = RULES
        .map(|(_, rule)| format!("-C \"{}\"\n", rule.join("\" \"")))
        .concat();
    let script = format!("*filter\n{checks}COMMIT\n*mangle\n-S {HINT}\nCOMMIT\n");
    let mut command = Command::new("iptables-restore");
    command
        .args(["-w", "5", "--noflush"])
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

async fn run(program: &str, arguments: &[&str]) -> io::Result<bool> {
    Ok(Command::new(program)
        .args(["-w", "5"])
        .args(arguments)
        .kill_on_drop(true)
        .output()
        .await?
        .status
        .success())
}
