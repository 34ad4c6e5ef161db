//! Finding and pulling images, and deciding who may use them.

mod credential_provider;
mod keyring;
mod manager;
mod metrics;
mod progress;
mod pull_records;
mod puller;
mod queue;
mod reference;
mod service_account;
mod verification;

pub(crate) use self::keyring::Keyring;
pub(crate) use self::manager::ImageManager;
pub(crate) use self::pull_records::PullRecords;
pub(crate) use self::queue::Urgency;
pub(crate) use self::reference::ImageReference;
pub(crate) use self::service_account::PullingPod;
pub(crate) use self::verification::ImageAccess;
