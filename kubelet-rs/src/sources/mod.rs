//! Which pods should run, and the API objects that they name.

pub(crate) mod objects;
