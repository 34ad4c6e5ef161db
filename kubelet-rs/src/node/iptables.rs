//! The two chains that a kubelet owns: a hint at which iptables back end is in use, and a guard on loopback addresses.

use std::io;
use std::time::Duration;

const CHECK_PERIOD: Duration = Duration::from_secs(60);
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

/// Puts them back whenever someone has flushed the firewall.
pub(crate) async fn keep_chains() {
    let mut has_complained = false;
    loop {
        if let Err(error) = ensure_chains().await
            && !std::mem::replace(&mut has_complained, true)
        {
            tracing::warn!(%error, "makeIPTablesUtilChains: cannot make the chains");
        }
        tokio::time::sleep(CHECK_PERIOD).await;
    }
}

async fn ensure_chains() -> io::Result<()> {
    // Making a chain fails if it is there, and that is as good.
    run("iptables", &["-t", "mangle", "-N", HINT]).await?;
    run("iptables", &["-N", LOOPBACK_GUARD[0]]).await?;
    for (verb, rule) in [
        ("-A", &LOOPBACK_GUARD[..]),
        ("-I", &["INPUT", "-j", LOOPBACK_GUARD[0]]),
        ("-I", &["OUTPUT", "-j", LOOPBACK_GUARD[0]]),
    ] {
        if !run("iptables", &[&["-C"], rule].concat()).await? && !run("iptables", &[&[verb], rule].concat()).await? {
            return Err(io::Error::other(format!("iptables refused the rule {}", rule.join(" "))));
        }
    }
    run("ip6tables", &["-t", "mangle", "-N", HINT]).await.map(drop)
}

async fn run(program: &str, arguments: &[&str]) -> io::Result<bool> {
    Ok(tokio::process::Command::new(program).args(["-w", "5"]).args(arguments).output().await?.status.success())
}
