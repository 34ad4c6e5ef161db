//! An issued certificate with its key, and how it outlasts a restart of the kubelet.
//!
//! The key is never written anywhere but to the volume, which is in memory, so it is read back from there. A record in
//! the pod's directory adds when to renew it.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::certificates::v1::PodCertificateRequestStatus;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::volumes::certificates_api::{decode_pem, encode_certificates};
use crate::volumes::error::{Error, FileResult, failed_precondition};
use crate::volumes::host::files::create_dir_all;

/// The API server allows no renewal this early. Without it, a node whose clock is ahead would renew without pause.
const MIN_RENEWAL_DELAY: Duration = Duration::from_secs(60);

/// Where one source's files are. Those in the volume are relative to it.
#[derive(Clone)]
pub(super) struct CredentialPaths {
    pub(super) volume: PathBuf,
    pub(super) bundle: Option<String>,
    pub(super) key: Option<String>,
    pub(super) chain: Option<String>,
    pub(super) record: PathBuf,
}

/// Has no `Debug`, so that it cannot reach a log.
#[derive(Clone)]
pub(super) struct Credential {
    /// The contents by path.
    pub(super) files: BTreeMap<String, String>,
    /// Unknown for files that upstream's kubelet wrote, or that a crash kept from being replaced.
    pub(super) lifetime: Option<Lifetime>,
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Lifetime {
    pub(super) begin_refresh_at: Timestamp,
    pub(super) not_after: Timestamp,
}

#[derive(Deserialize, Serialize)]
struct Record {
    /// Of the files that the record is about.
    digest: String,
    #[serde(flatten)]
    lifetime: Lifetime,
}

impl Credential {
    pub(super) fn issued(
        paths: &CredentialPaths,
        key_pem: &str,
        status: &PodCertificateRequestStatus,
        now: Timestamp,
    ) -> Result<Self, Error> {
        let certificates = status
            .certificate_chain
            .as_deref()
            .and_then(|chain| decode_pem(chain).ok());
        let certificates = certificates.filter(|certificates| !certificates.is_empty());
        let (Some(certificates), Some(begin_refresh_at), Some(not_after)) =
            (certificates, &status.begin_refresh_at, &status.not_after)
        else {
            failed_precondition!(
                "an issued PodCertificateRequest lacks a readable chain, beginRefreshAt or notAfter"
            )
        };
        let chain = encode_certificates(&certificates);
        let contents = [
            (&paths.bundle, format!("{key_pem}{chain}")),
            (&paths.key, key_pem.to_owned()),
            (&paths.chain, chain),
        ];
        Ok(Self {
            files: contents
                .into_iter()
                .filter_map(|(path, text)| Some((path.clone()?, text)))
                .collect(),
            lifetime: Some(Lifetime {
                begin_refresh_at: begin_refresh_at.0.max(now + MIN_RENEWAL_DELAY),
                not_after: not_after.0,
            }),
        })
    }

    /// `None` unless the volume has all of the files.
    pub(super) fn restore(paths: &CredentialPaths) -> Option<Self> {
        let read = |path: &String| {
            Some((
                path.clone(),
                fs::read_to_string(paths.volume.join(path)).ok()?,
            ))
        };
        let files = [&paths.bundle, &paths.key, &paths.chain]
            .into_iter()
            .flatten()
            .map(read)
            .collect::<Option<_>>()?;
        let record = fs::read(&paths.record)
            .ok()
            .and_then(|json| serde_json::from_slice::<Record>(&json).ok());
        let record = record.filter(|record| record.digest == digest(&files));
        Some(Self {
            files,
            lifetime: record.map(|record| record.lifetime),
        })
    }

    /// Not durable, because a damaged record only causes an early renewal.
    pub(super) fn write_record(&self, paths: &CredentialPaths) -> Result<(), Error> {
        let record = self.lifetime.map(|lifetime| Record {
            digest: digest(&self.files),
            lifetime,
        });
        paths.record.parent().map_or(Ok(()), create_dir_all)?;
        fs::write(&paths.record, serde_json::json!(record).to_string())
            .with_path("write", &paths.record)
    }
}

fn digest(files: &BTreeMap<String, String>) -> String {
    hex::encode(Sha256::digest(String::from_iter(
        files.values().map(String::as_str),
    )))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    const CHAIN: &str = "-----BEGIN CERTIFICATE-----\nAQID\n-----END CERTIFICATE-----\n";

    fn paths(root: &tempfile::TempDir) -> CredentialPaths {
        CredentialPaths {
            volume: root.path().to_owned(),
            bundle: Some("bundle".into()),
            key: None,
            chain: Some("chain".into()),
            record: root.path().join("plugin/record.json"),
        }
    }

    fn issue(paths: &CredentialPaths, key: &str, now: &str) -> Credential {
        let status = json!({
            "certificateChain": format!("A comment\n{CHAIN}"),
            "beginRefreshAt": "2030-01-01T12:00:00Z", "notAfter": "2030-01-02T00:00:00Z",
        });
        Credential::issued(
            paths,
            key,
            &serde_json::from_value(status).unwrap(),
            now.parse().unwrap(),
        )
        .unwrap()
    }

    #[test]
    fn renewal_is_when_the_signer_says_but_not_at_once() {
        let paths = paths(&tempfile::tempdir().unwrap());
        let renewal = |now| {
            issue(&paths, "", now)
                .lifetime
                .unwrap()
                .begin_refresh_at
                .to_string()
        };
        assert_eq!(renewal("2030-01-01T00:00:00Z"), "2030-01-01T12:00:00Z");
        assert_eq!(renewal("2030-01-01T13:00:00Z"), "2030-01-01T13:01:00Z");
    }

    #[test]
    fn a_record_counts_only_for_the_files_that_it_was_written_for() {
        let root = tempfile::tempdir().unwrap();
        let paths = paths(&root);
        let old = issue(&paths, "old\n", "2030-01-01T00:00:00Z");
        assert_eq!(old.files["bundle"], format!("old\n{CHAIN}"));
        old.write_record(&paths).unwrap();
        assert!(Credential::restore(&paths).is_none());

        for (path, text) in &old.files {
            fs::write(root.path().join(path), text).unwrap();
        }
        assert_eq!(Credential::restore(&paths).unwrap().lifetime, old.lifetime);

        issue(&paths, "new\n", "2030-01-01T00:00:00Z")
            .write_record(&paths)
            .unwrap();
        let restored = Credential::restore(&paths).unwrap();
        assert_eq!(restored.files, old.files);
        assert_eq!(restored.lifetime, None);
    }
}
