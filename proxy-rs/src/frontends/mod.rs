//! Frontends: for each address of a Service, the backends that each kind of client is sent to.
//!
//! [`derive`] implements all Service semantics. A data plane only writes its result into the kernel.

mod derive;
mod frontend;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod topology;

pub(crate) use derive::{LocalNode, derive};
pub(crate) use frontend::{
    Backend, Frontend, FrontendAddress, FrontendKind, Masquerade, SessionAffinity, Target,
};
pub(crate) use table::{FrontendChange, FrontendTable};
pub(crate) use topology::unused_endpoints;
