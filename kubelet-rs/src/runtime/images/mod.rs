//! Finding and pulling images.

mod credential_provider;
mod keyring;
mod manager;
mod progress;
mod reference;
mod service_account;

pub(crate) use self::keyring::Keyring;
pub(crate) use self::manager::ImageManager;
pub(crate) use self::reference::ImageReference;
pub(crate) use self::service_account::PullingPod;
