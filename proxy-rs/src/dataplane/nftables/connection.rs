//! Commits transactions to nftables, and lists what it holds.

use std::ffi::CStr;
use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU32, Ordering};

use netlink_bindings::nftables::{
    ChainAttrs, GenAttrs, IterableRuleAttrs, IterableSetelemAttrs, Request, RuleAttrs, SetAttrs,
    SetelemListAttrs,
};
use netlink_bindings::traits::NetlinkRequest;
use netlink_bindings::utils::ErrorContext;

use super::batch::{Batch, header};
use crate::dataplane::error::{Error, NetlinkOperation};
use crate::model::IpFamily;
use crate::netlink::{Dump, MessageBuffer, Socket, retry_interrupted};

/// The methods of [`Socket`] that a connection uses, so that tests can replace the kernel.
pub(crate) trait Transport: Send + Sync {
    fn port_id(&self) -> io::Result<u32>;
    fn execute(&self, requests: &MessageBuffer) -> io::Result<()>;
    fn query(&self, request: &MessageBuffer, visit: &mut dyn FnMut(&[u8])) -> io::Result<Dump<()>>;
}

impl Transport for Socket {
    fn port_id(&self) -> io::Result<u32> {
        Socket::port_id(self)
    }

    fn execute(&self, requests: &MessageBuffer) -> io::Result<()> {
        Socket::execute(self, requests)
    }

    fn query(&self, request: &MessageBuffer, visit: &mut dyn FnMut(&[u8])) -> io::Result<Dump<()>> {
        Socket::query(self, request, visit)
    }
}

pub(crate) struct Connection {
    transport: Box<dyn Transport>,
    own_transactions: AtomicU32,
}

impl Connection {
    pub fn open() -> Result<Self, Error> {
        let socket =
            Socket::open().map_err(|error| Error::Netlink(NetlinkOperation::Open, error))?;
        Ok(Self::with_transport(socket))
    }

    pub fn with_transport(transport: impl Transport + 'static) -> Self {
        Self {
            transport: Box::new(transport),
            own_transactions: AtomicU32::new(0),
        }
    }

    pub(super) fn port_id(&self) -> io::Result<u32> {
        self.transport.port_id()
    }

    pub(super) fn commit(&self, batch: Batch) -> Result<(), Error> {
        if let Some(messages) = batch.finish() {
            self.execute(&messages)?;
            self.own_transactions.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// Sends the batch without its end message, so that the kernel validates it and then rolls it back.
    pub(super) fn dry_run(&self, batch: Batch) -> Result<(), Error> {
        self.execute(batch.without_end())
    }

    /// A counter that changes when another program changes any table: the ruleset's generation minus our own commits.
    pub(super) fn foreign_transactions(&self) -> Result<u32, Error> {
        let request = Request::new()
            .set_flags(libc::NLM_F_ACK as u16)
            .op_getgen_do(&header(IpFamily::V4));
        let mut generation = 0;
        self.query(&request, |reply| {
            generation = GenAttrs::new(reply).get_id().unwrap_or_default();
        })?;
        Ok(generation.wrapping_sub(self.own_transactions.load(Ordering::Relaxed)))
    }

    pub(super) fn chain_names(
        &self,
        family: IpFamily,
        table: &str,
    ) -> Result<Dump<Vec<String>>, Error> {
        let mut request = Request::new().op_getchain_dump(&header(family));
        request.encode().push_table_bytes(table.as_bytes());
        retry_interrupted(|| {
            let mut names = Vec::new();
            let dump = self.query(&request, |reply| {
                let chain = ChainAttrs::new(reply);
                // The kernel dumps the chains of every table, whatever the request says.
                if as_str(chain.get_table()) == Some(table) {
                    names.extend(as_str(chain.get_name()).map(String::from));
                }
            })?;
            Ok(dump.with_value(names))
        })
    }

    pub(super) fn set_names(
        &self,
        family: IpFamily,
        table: &str,
    ) -> Result<Dump<Vec<String>>, Error> {
        let mut request = Request::new().op_getset_dump(&header(family));
        request.encode().push_table_bytes(table.as_bytes());
        retry_interrupted(|| {
            let mut names = Vec::new();
            let dump = self.query(&request, |reply| {
                let set = SetAttrs::new(reply);
                if as_str(set.get_table()) == Some(table) {
                    names.extend(as_str(set.get_name()).map(String::from));
                }
            })?;
            Ok(dump.with_value(names))
        })
    }

    pub(super) fn visit_rules(
        &self,
        family: IpFamily,
        table: &str,
        mut visit: impl FnMut(IterableRuleAttrs<'_>),
    ) -> Result<Dump<()>, Error> {
        let mut request = Request::new().op_getrule_dump(&header(family));
        request.encode().push_table_bytes(table.as_bytes());
        self.query(&request, |reply| visit(RuleAttrs::new(reply)))
    }

    pub(super) fn visit_elements(
        &self,
        family: IpFamily,
        table: &str,
        set: &str,
        mut visit: impl FnMut(IterableSetelemAttrs<'_>),
    ) -> Result<Dump<()>, Error> {
        let mut request = Request::new().op_getsetelem_dump(&header(family));
        request
            .encode()
            .push_table_bytes(table.as_bytes())
            .push_set_bytes(set.as_bytes());
        self.query(&request, |reply| {
            if let Ok(list) = SetelemListAttrs::new(reply).get_elements() {
                list.get_elem().for_each(&mut visit);
            }
        })
    }

    fn execute(&self, requests: &MessageBuffer) -> Result<(), Error> {
        self.transport
            .execute(requests)
            .map_err(|error| Error::Netlink(NetlinkOperation::Write, error))
    }

    /// Treats a table or set that does not exist as empty.
    fn query(
        &self,
        request: &impl NetlinkRequest,
        mut visit: impl FnMut(&[u8]),
    ) -> Result<Dump<()>, Error> {
        let request = MessageBuffer::from_request(request);
        match self.transport.query(&request, &mut visit) {
            Ok(dump) => Ok(dump),
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(Dump::default()),
            Err(error) => Err(Error::Netlink(NetlinkOperation::Read, error)),
        }
    }
}

/// The value of a string attribute, if it is present and is UTF-8.
pub(super) fn as_str(attribute: Result<&CStr, ErrorContext>) -> Option<&str> {
    attribute.ok()?.to_str().ok()
}

/// Repeats a comparison with the kernel while it finds a mismatch in an interrupted dump, since that proves nothing.
/// A match is accepted at once, so that a large table can be checked on a host where every long dump is interrupted.
pub(super) fn confirm_mismatch<T>(
    mut compare: impl FnMut() -> Result<Dump<T>, Error>,
    is_match: impl Fn(&T) -> bool,
) -> Result<T, Error> {
    let dump = retry_interrupted(|| {
        let mut dump = compare()?;
        dump.is_interrupted &= !is_match(&dump.value);
        Ok::<_, Error>(dump)
    })?;
    if dump.is_interrupted {
        return Err(Error::DumpInterrupted);
    }
    Ok(dump.value)
}
