//! The client certificate that a kubeconfig names.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use kube::config::AuthInfo;
use serde_json::json;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {}", path.display())]
    File {
        path: PathBuf,
        source: std::io::Error,
    },
    #[error("the kubeconfig's {0}-data is not base 64")]
    Encoding(&'static str),
    #[error("the kubeconfig has a client certificate or a key, but not both")]
    Incomplete,
}

/// In PEM. Both may be the same text.
pub struct ClientCertificate {
    pub chain: Vec<u8>,
    pub key: Vec<u8>,
}

impl ClientCertificate {
    pub fn read(user: &AuthInfo) -> Result<Option<Self>, Error> {
        let user = json!(user);
        let part = |field: &'static str| match (
            user[format!("{field}-data")].as_str(),
            user[field].as_str(),
        ) {
            (Some(data), _) if !data.is_empty() => {
                let unwrapped: String = data.split_whitespace().collect();
                BASE64_STANDARD
                    .decode(unwrapped)
                    .map(Some)
                    .map_err(|_| Error::Encoding(field))
            }
            (_, Some(path)) if !path.is_empty() => {
                std::fs::read(path).map(Some).map_err(|source| Error::File {
                    path: path.into(),
                    source,
                })
            }
            _ => Ok(None),
        };
        match (part("client-certificate")?, part("client-key")?) {
            (Some(chain), Some(key)) => Ok(Some(Self { chain, key })),
            (None, None) => Ok(None),
            _ => Err(Error::Incomplete),
        }
    }
}
