//! The proxy from its store to its data plane, with no threads, servers or conntrack.

use std::collections::BTreeSet;

use super::api::Api;
use crate::config::Config;
use crate::dataplane::Kernel;
use crate::dataplane::fake::FakeKernel;
use crate::model::{Family, Store, Update};
use crate::reconciler::sync::Synchronizer;

pub(super) struct Proxy<'a> {
    config: &'a Config,
    store: Store,
    rules: Synchronizer<Kernel>,
}

impl<'a> Proxy<'a> {
    pub fn start(config: &'a Config, kernel: &mut FakeKernel, api: &Api) -> Self {
        let mut proxy = Self {
            config,
            store: Store::default(),
            rules: Synchronizer::new(kernel.open(config)),
        };
        proxy.watch(api.list());
        proxy
    }

    pub fn watch(&mut self, updates: Vec<Update>) {
        for update in updates {
            self.store.apply(update);
        }
    }

    /// Gives whether all rules were written. The proxy's own two checks must then find nothing wrong.
    pub fn sync(&mut self, place: &str) -> bool {
        let node = self.store.node().expect("the proxy's Node");
        let network = self.config.network(node);
        let mut here = self.config.here(node);
        // The machine that runs the test may have no IPv6.
        here.families = Family::BOTH.into();
        self.rules.configure(&mut self.store, here, network);
        let written = self.rules.sync(&mut self.store).unwrap();

        self.rules.check(&mut self.store);
        let repair = self.rules.sync(&mut self.store).unwrap().everything;
        assert!(repair.is_none(), "{place}: the periodic check finds damage");
        let differences = self.rules.differences().unwrap().into_iter();
        let differences: Vec<_> = differences
            // The fake kernel has maps, but no programs.
            .filter(|found| found.place != "eBPF links")
            .map(|found| format!("{}: {} {}", found.place, found.entry, found.fault))
            .collect();
        assert!(differences.is_empty(), "{place}: {differences:#?}");
        written.everything.is_some()
    }

    pub fn events(&self) -> BTreeSet<String> {
        let problems = self.rules.problems();
        problems
            .map(|problem| format!("{}: {}", problem.service.name, problem.message))
            .collect()
    }
}
