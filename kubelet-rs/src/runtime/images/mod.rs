//! Finding and pulling images.

mod keyring;
mod progress;
mod providers;
mod reference;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, WeakShared};
use tokio::sync::Semaphore;
use tokio::time::Instant;

pub(crate) use self::keyring::Keyring;
use self::keyring::Login;
use self::providers::Provider;
pub(crate) use self::reference::Reference;
use super::{Error, Runtime, cri};
use crate::config::Config;
use crate::rate::Rate;

const PRESENCE_CHECK_PERIOD: Duration = Duration::from_secs(10);

/// It gives the image's reference, and how long it took once its turn had come.
type Pull = BoxFuture<'static, Result<(String, Duration), Error>>;

/// Pods share a pull only if all of this is the same, so that none gets an image through another's login.
#[derive(Clone, PartialEq, Eq, Hash)]
struct PullKey {
    image: String,
    runtime_handler: String,
    logins: Vec<Login>,
}

pub(crate) struct Images {
    runtime: Runtime,
    root_dir: PathBuf,
    providers: Vec<Provider>,
    turns: Arc<Semaphore>,
    rate: Arc<Rate>,
    /// Weak, so that a pull is cancelled when no pod waits for it any more.
    pulls: Mutex<HashMap<PullKey, WeakShared<Pull>>>,
}

impl Images {
    pub(crate) fn new(
        runtime: Runtime,
        config: &Config,
    ) -> Result<Self, component::document::Error> {
        let programs = config
            .image_credential_provider_bin_dir
            .as_deref()
            .unwrap_or(Path::new(""));
        let providers = config
            .image_credential_provider_config
            .as_ref()
            .map(|file| providers::load(file, programs));
        let at_once = if config.serialize_image_pulls {
            Some(1)
        } else {
            config.max_parallel_image_pulls
        };
        Ok(Self {
            runtime,
            root_dir: config.root_dir.clone(),
            providers: providers.transpose()?.unwrap_or_default(),
            turns: Arc::new(Semaphore::new(
                at_once.map_or(Semaphore::MAX_PERMITS, |pulls| pulls as usize),
            )),
            rate: Arc::new(Rate::new(config.registry_pull_qps, config.registry_burst)),
            pulls: Mutex::default(),
        })
    }

    pub(crate) async fn find(&self, image: &Reference) -> Result<Option<cri::Image>, Error> {
        status(&self.runtime, &image.tagged).await
    }

    /// Resolves once someone has put the image on the node, as by `ctr images import`.
    pub(crate) fn until_present(&self, image: &Reference) -> impl Future<Output = ()> + use<> {
        let runtime = self.runtime.clone();
        let name = image.tagged.clone();
        async move {
            loop {
                tokio::time::sleep(PRESENCE_CHECK_PERIOD).await;
                if let Ok(Some(_)) = status(&runtime, &name).await {
                    return;
                }
            }
        }
    }

    /// Tries the pod's logins, then the node's, or none if there are none.
    pub(crate) async fn pull(
        &self,
        image: &Reference,
        secrets: &[Keyring],
        sandbox: &cri::PodSandboxConfig,
        runtime_handler: &str,
    ) -> Result<(cri::Image, Duration), Error> {
        let mut provided = Vec::new();
        for provider in &self.providers {
            provided.push(provider.keyring(image).await);
        }
        let of_node = [Keyring::from_node(&self.root_dir).await];
        let logins = [secrets, &of_node, &provided]
            .into_iter()
            .flat_map(|keyrings| keyring::logins(keyrings, image))
            .collect();
        let key = PullKey {
            image: image.tagged.clone(),
            runtime_handler: runtime_handler.to_owned(),
            logins,
        };
        let pull = {
            let mut pulls = self.pulls.lock().unwrap_or_else(PoisonError::into_inner);
            pulls.retain(|_, pull| pull.upgrade().is_some_and(|pull| pull.peek().is_none()));
            pulls
                .get(&key)
                .and_then(WeakShared::upgrade)
                .unwrap_or_else(|| {
                    let pull = pull(
                        self.runtime.clone(),
                        self.turns.clone(),
                        self.rate.clone(),
                        key.clone(),
                        sandbox.clone(),
                    )
                    .boxed()
                    .shared();
                    pulls.extend(pull.downgrade().map(|weak| (key, weak)));
                    pull
                })
        };
        let (reference, took) = pull.await?;
        let pulled = status(&self.runtime, &reference).await?;
        pulled.map(|image| (image, took)).ok_or_else(|| {
            tonic::Status::not_found("the image was removed right after its pull").into()
        })
    }
}

async fn status(runtime: &Runtime, image: &str) -> Result<Option<cri::Image>, Error> {
    let request = cri::ImageStatusRequest {
        image: Some(spec(image)),
        verbose: false,
    };
    Ok(runtime.call(request).await?.image)
}

async fn pull(
    runtime: Runtime,
    turns: Arc<Semaphore>,
    rate: Arc<Rate>,
    key: PullKey,
    sandbox: cri::PodSandboxConfig,
) -> Result<(String, Duration), Error> {
    let _turn = turns.acquire().await;
    rate.admit().await;
    let began = Instant::now();
    let mut logins = key.logins.into_iter();
    let mut causes = Vec::new();
    loop {
        let auth = logins.next().map(
            |Login {
                 username, password, ..
             }| cri::AuthConfig {
                username,
                password,
                ..Default::default()
            },
        );
        let request = cri::PullImageRequest {
            image: Some(cri::ImageSpec {
                annotations: sandbox.annotations.clone(),
                ..spec(&key.image)
            }),
            auth,
            sandbox_config: Some(sandbox.clone()),
        };
        // A large image takes as long as it takes; the runtime gives up on a pull that makes no progress.
        let error = match runtime.call_lasting(Duration::MAX, request).await {
            Ok(reply) => return Ok((reply.image_ref, began.elapsed())),
            Err(error) => error,
        };
        // A stale login's "unauthorized" must not hide a good one's "not found".
        if !causes.contains(&error.message) {
            causes.push(error.message);
        }
        if logins.len() == 0 {
            return Err(Error {
                code: error.code,
                message: causes.join("; "),
            });
        }
    }
}

fn spec(image: &str) -> cri::ImageSpec {
    cri::ImageSpec {
        image: image.to_owned(),
        user_specified_image: image.to_owned(),
        ..Default::default()
    }
}
