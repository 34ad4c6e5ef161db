//! The standby marker in kube-proxy's table.

use super::batch::Batch;
use super::cleanup::remove_placeholder;
use super::connection::{Connection, as_str};
use super::entry::{KUBE_PROXY_TABLE, STANDBY_MARKERS, add_standby_markers};
use crate::dataplane::Error;
use crate::dataplane::standby::{Marker, MarkerState};
use crate::model::IpFamily;
use crate::netlink::retry_interrupted;

pub(in crate::dataplane) struct TableMarker<'a> {
    pub connection: &'a Connection,
    pub family: IpFamily,
}

impl Marker for TableMarker<'_> {
    fn state(&self) -> Result<MarkerState, Error> {
        let state = retry_interrupted(|| {
            let mut state = MarkerState::Missing;
            let mut dump = self
                .connection
                .visit_rules(self.family, KUBE_PROXY_TABLE, |rule| {
                    let chain = as_str(rule.get_chain()).unwrap_or_default();
                    if !STANDBY_MARKERS.names.contains(&chain) {
                        state = MarkerState::Replaced;
                    } else if state == MarkerState::Missing {
                        state = MarkerState::Set;
                    }
                })?;
            // One rule of kube-proxy's is proof enough.
            dump.is_interrupted &= state != MarkerState::Replaced;
            Ok::<_, Error>(dump.with_value(state))
        })?;
        if state.is_interrupted {
            return Err(Error::DumpInterrupted);
        }
        Ok(state.value)
    }

    fn set(&self) -> Result<(), Error> {
        let mut batch = Batch::new(self.family, KUBE_PROXY_TABLE);
        add_standby_markers(&mut batch);
        self.connection.commit(batch)
    }

    fn remove(&self) -> Result<(), Error> {
        remove_placeholder(self.connection, self.family)
    }
}
