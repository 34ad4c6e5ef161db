//! Asks the cluster for a certificate.

use std::path::Path;
use std::time::Duration;

use component::{Api, Connection, watch};
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{
    CertificateSigningRequest, CertificateSigningRequestSpec,
};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

use super::Error;
use super::certificate::Certificate;

/// How long an approver gets before a new request is made.
pub(super) const PATIENCE: Duration = Duration::from_secs(15 * 60);

pub(super) enum Purpose {
    Client,
    Serving { names: Vec<String> },
}

pub(super) async fn request(
    connection: Connection,
    node_name: &str,
    purpose: Purpose,
    patience: Duration,
) -> Result<Certificate, Error> {
    let key = KeyPair::generate()?;
    let wanted = signing_request(node_name, purpose, &key)?;
    let api = Api::<CertificateSigningRequest>::all(connection.client().await);
    let name = api
        .create(&wanted)
        .await
        .map_err(Error::Request)?
        .name_any();
    tracing::info!(
        name,
        signer = wanted.spec.signer_name,
        "waiting for a certificate signing request to be approved"
    );
    let issued = tokio::time::timeout(patience, issued(connection, &name)).await;
    match issued.unwrap_or_else(|_| Err("was not approved in time".to_owned())) {
        Ok(chain) => Certificate::parse(&chain, key.serialize_pem().as_bytes(), Path::new(&name)),
        Err(outcome) => Err(Error::NotIssued { name, outcome }),
    }
}

fn signing_request(
    node_name: &str,
    purpose: Purpose,
    key: &KeyPair,
) -> Result<CertificateSigningRequest, Error> {
    let (signer, usage, names) = match purpose {
        Purpose::Client => (
            "kubernetes.io/kube-apiserver-client-kubelet",
            "client auth",
            Vec::new(),
        ),
        Purpose::Serving { names } => ("kubernetes.io/kubelet-serving", "server auth", names),
    };
    let mut subject = CertificateParams::new(names)?;
    subject.distinguished_name = DistinguishedName::new();
    subject
        .distinguished_name
        .push(DnType::OrganizationName, "system:nodes");
    subject
        .distinguished_name
        .push(DnType::CommonName, format!("system:node:{node_name}"));
    Ok(CertificateSigningRequest {
        metadata: ObjectMeta {
            generate_name: Some("csr-".into()),
            ..Default::default()
        },
        spec: CertificateSigningRequestSpec {
            request: ByteString(subject.serialize_request(key)?.pem()?.into_bytes()),
            signer_name: signer.into(),
            usages: Some(vec!["digital signature".into(), usage.into()]),
            ..Default::default()
        },
        status: None,
    })
}

/// The chain, or what became of the request instead.
async fn issued(connection: Connection, name: &str) -> Result<Vec<u8>, String> {
    let mut versions = watch::named::<CertificateSigningRequest>(connection, None, name);
    while let Some(version) = versions.next().await {
        let status = match version {
            Ok(Some(request)) => request.status.unwrap_or_default(),
            Ok(None) => break,
            Err(_) => continue,
        };
        if let Some(end) = status
            .conditions
            .iter()
            .flatten()
            .find(|end| ["Denied", "Failed"].contains(&&*end.type_))
        {
            return Err(format!(
                "ended as {}: {}",
                end.type_,
                end.message.as_deref().unwrap_or("no reason is given")
            ));
        }
        if let Some(ByteString(chain)) = status.certificate.filter(|chain| !chain.0.is_empty()) {
            return Ok(chain);
        }
    }
    Err("was deleted".to_owned())
}
