//! Sends transactions to nftables, and reads back what it holds.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU32, Ordering};

use super::batch::{Batch, CHAIN_NAME, ELEMENT_SET, SET_NAME, TABLE_NAME, message_type};
use crate::dataplane::Error;
use crate::model::Family;
use crate::netlink::{Socket, Value, Writer};

pub(super) const GENERATION_ID: u16 = 1;

/// What a connection needs of a [`Socket`], so that tests can stand in for the kernel.
pub(crate) trait Transport: Send + Sync {
    fn port(&self) -> io::Result<u32>;
    fn execute(&self, requests: &Writer) -> io::Result<()>;
    fn query(&self, request: &Writer, visit: &mut dyn FnMut(Value<'_>)) -> io::Result<()>;
}

impl Transport for Socket {
    fn port(&self) -> io::Result<u32> {
        Socket::port(self)
    }

    fn execute(&self, requests: &Writer) -> io::Result<()> {
        Socket::execute(self, requests)
    }

    fn query(&self, request: &Writer, visit: &mut dyn FnMut(Value<'_>)) -> io::Result<()> {
        Socket::query(self, request, visit)
    }
}

pub(crate) struct Connection {
    socket: Box<dyn Transport>,
    own_transactions: AtomicU32,
}

impl Connection {
    pub fn open() -> Result<Self, Error> {
        let socket = Socket::open(0).map_err(|error| Error::Netlink("reach netfilter", error))?;
        Ok(Self::over(socket))
    }

    pub fn over(socket: impl Transport + 'static) -> Self {
        Self {
            socket: Box::new(socket),
            own_transactions: AtomicU32::new(0),
        }
    }

    pub(super) fn port(&self) -> io::Result<u32> {
        self.socket.port()
    }

    pub(super) fn commit(&self, batch: Batch) -> Result<(), Error> {
        if let Some(messages) = batch.finish() {
            self.socket
                .execute(&messages)
                .map_err(|error| Error::Netlink("write nftables rules", error))?;
            self.own_transactions.fetch_add(1, Ordering::Relaxed);
        }
        Ok(())
    }

    /// The kernel checks a transaction that has no end as it does any other, and then undoes it.
    pub(super) fn rehearse(&self, batch: Batch) -> Result<(), Error> {
        self.socket
            .execute(batch.unfinished())
            .map_err(|error| Error::Netlink("write nftables rules", error))
    }

    /// A number that changes when anyone else changes any table.
    pub(super) fn foreign_transactions(&self) -> Result<u32, Error> {
        let mut request = Writer::default();
        request.message(
            message_type(libc::NFT_MSG_GETGEN),
            libc::NLM_F_ACK,
            Family::V4,
            |_| {},
        );
        let mut generation = 0;
        self.query(&request, |answer| {
            generation = answer.array(GENERATION_ID).map_or(0, u32::from_be_bytes)
        })?;
        Ok(generation.wrapping_sub(self.own_transactions.load(Ordering::Relaxed)))
    }

    pub(super) fn chains(&self, family: Family, table: &str) -> Result<Vec<String>, Error> {
        self.names(libc::NFT_MSG_GETCHAIN, CHAIN_NAME, family, table)
    }

    pub(super) fn sets(&self, family: Family, table: &str) -> Result<Vec<String>, Error> {
        self.names(libc::NFT_MSG_GETSET, SET_NAME, family, table)
    }

    pub(super) fn visit_rules(
        &self,
        family: Family,
        table: &str,
        visit: impl FnMut(Value<'_>),
    ) -> Result<(), Error> {
        self.query(&dump(libc::NFT_MSG_GETRULE, family, table, None), visit)
    }

    /// Each visit brings a list of them.
    pub(super) fn visit_elements(
        &self,
        family: Family,
        table: &str,
        set: &str,
        visit: impl FnMut(Value<'_>),
    ) -> Result<(), Error> {
        self.query(
            &dump(libc::NFT_MSG_GETSETELEM, family, table, Some(set)),
            visit,
        )
    }

    fn names(
        &self,
        request: i32,
        attribute: u16,
        family: Family,
        table: &str,
    ) -> Result<Vec<String>, Error> {
        let mut names = Vec::new();
        self.query(&dump(request, family, table, None), |answer| {
            names.extend(
                answer
                    .text(attribute)
                    .filter(|_| answer.text(TABLE_NAME) == Some(table))
                    .map(String::from),
            );
        })?;
        Ok(names)
    }

    /// A table or a set that does not exist holds nothing.
    fn query(&self, request: &Writer, mut visit: impl FnMut(Value<'_>)) -> Result<(), Error> {
        match self.socket.query(request, &mut visit) {
            Err(error) if error.kind() != ErrorKind::NotFound => {
                Err(Error::Netlink("read nftables rules", error))
            }
            _ => Ok(()),
        }
    }
}

fn dump(kind: i32, family: Family, table: &str, set: Option<&str>) -> Writer {
    let mut request = Writer::default();
    request.message(message_type(kind), libc::NLM_F_DUMP, family, |body| {
        body.text(TABLE_NAME, table);
        if let Some(set) = set {
            body.text(ELEMENT_SET, set);
        }
    });
    request
}
