//! A Kubernetes Service proxy that replaces kube-proxy.
//!
//! `watches` reduce API objects to the `model`. The `reconciler` derives the `frontends` of the Services that changed,
//! and hands the difference to the `dataplane`, to `conntrack` and to the `health` servers.

mod config;
mod conntrack;
mod daemon;
mod dataplane;
mod frontends;
mod health;
mod metrics;
mod model;
mod netlink;
mod network;
mod reconciler;
mod tuning;
mod watches;

use config::{Action, Invocation, Mode};

/// Does what the process's command line asks.
pub fn run() -> anyhow::Result<()> {
    let invocation = Invocation::parse(component::flags::arguments())?;
    component::logging::init(invocation.verbosity, invocation.log_format);
    for notice in &invocation.notices {
        tracing::warn!("{notice}");
    }
    match invocation.action {
        Action::PrintVersion => println!("Kubernetes {}", component::VERSION),
        Action::CleanUp(bpffs) => dataplane::clean_up(&bpffs)?,
        Action::Tune(config) => {
            tuning::tune_node(&config).into_iter().try_for_each(Err)?;
            if config.mode == Mode::Ebpf {
                ebpf::mount_bpffs(&config.ebpf.bpffs)?;
            }
        }
        Action::Run(config) => {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(daemon::run(config))?;
        }
    }
    Ok(())
}
