//! Finding and pulling images.

mod credential_provider;
mod keyring;
mod manager;
mod progress;
mod reference;

pub(crate) use self::keyring::Keyring;
pub(crate) use self::manager::ImageManager;
pub(crate) use self::reference::ImageReference;
