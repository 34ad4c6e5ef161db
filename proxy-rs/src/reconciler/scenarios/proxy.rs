//! The proxy from its store to its data plane, with no threads, servers or conntrack.

use std::collections::BTreeSet;

use super::api::FakeApiServer;
use crate::config::Config;
use crate::dataplane::Kernel;
use crate::dataplane::fake::FakeKernel;
use crate::model::{IpFamily, ObjectEvent, Store};
use crate::reconciler::sync::RuleSyncer;

pub(super) struct Proxy<'a> {
    config: &'a Config,
    store: Store,
    syncer: RuleSyncer<Kernel>,
}

impl<'a> Proxy<'a> {
    pub fn start(config: &'a Config, kernel: &mut FakeKernel, api: &FakeApiServer) -> Self {
        let mut proxy = Self {
            config,
            store: Store::default(),
            syncer: RuleSyncer::new(kernel.open(config)),
        };
        proxy.watch(api.list());
        proxy
    }

    pub fn watch(&mut self, events: Vec<ObjectEvent>) {
        for event in events {
            self.store.apply(event);
        }
    }

    /// Returns whether it was a full sync. Asserts that the periodic check and `verify` then find nothing wrong.
    pub fn sync(&mut self, context: &str) -> bool {
        let node = self.store.node().expect("the proxy's Node");
        let network = self.config.network(node);
        let mut local_node = self.config.local_node(node);
        // The machine that runs the test may have no IPv6.
        local_node.families = IpFamily::ALL.into();
        self.syncer.configure(&mut self.store, local_node, network);
        let result = self.syncer.sync(&mut self.store).unwrap();

        self.syncer.check(&mut self.store);
        let repair = self.syncer.sync(&mut self.store).unwrap().full_sync;
        assert!(
            repair.is_none(),
            "{context}: the periodic check finds damage"
        );
        let differences = self.syncer.differences().unwrap().into_iter();
        let differences: Vec<_> = differences
            // The fake kernel has maps, but no programs.
            .filter(|difference| difference.location != "eBPF links")
            .map(|difference| {
                format!(
                    "{}: {} {}",
                    difference.location, difference.entry, difference.kind
                )
            })
            .collect();
        assert!(differences.is_empty(), "{context}: {differences:#?}");
        result.full_sync.is_some()
    }

    pub fn events(&self) -> BTreeSet<String> {
        let failures = self.syncer.failures();
        failures
            .map(|failure| format!("{}: {}", failure.service.name, failure.message))
            .collect()
    }
}
