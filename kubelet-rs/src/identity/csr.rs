//! Requests a certificate from the cluster with a CertificateSigningRequest.

use std::path::Path;
use std::time::Duration;

use component::{Api, Backoff, ClientHandle, watch};
use futures::StreamExt;
use k8s_openapi::ByteString;
use k8s_openapi::api::certificates::v1::{
    CertificateSigningRequest, CertificateSigningRequestSpec,
};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use rcgen::{CertificateParams, DistinguishedName, DnType, KeyPair};

use super::certificate::Certificate;
use super::error::{CsrFailure, Error};

/// How long to wait for approval before making a new request.
pub(super) const APPROVAL_TIMEOUT: Duration = Duration::from_secs(15 * 60);

const INITIAL_RETRY_DELAY: Duration = Duration::from_millis(250);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);
pub(super) const RETRY_BACKOFF: Backoff = Backoff::new(INITIAL_RETRY_DELAY, MAX_RETRY_DELAY);

pub(super) enum Purpose {
    Client,
    Serving { names: Vec<String> },
}

pub(super) async fn request_certificate(
    connection: ClientHandle,
    node_name: &str,
    purpose: Purpose,
    approval_timeout: Duration,
) -> Result<Certificate, Error> {
    let key = KeyPair::generate()?;
    let csr = signing_request(node_name, purpose, &key)?;
    let api = Api::<CertificateSigningRequest>::all(connection.client().await);
    let name = api.create(&csr).await.map_err(Error::CreateCsr)?.name_any();
    tracing::info!(
        name,
        signer = csr.spec.signer_name,
        "waiting for a certificate signing request to be approved"
    );
    let issued =
        tokio::time::timeout(approval_timeout, wait_for_certificate(connection, &name)).await;
    match issued.unwrap_or(Err(CsrFailure::Timeout)) {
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
    let mut params = CertificateParams::new(names)?;
    params.distinguished_name = DistinguishedName::new();
    params
        .distinguished_name
        .push(DnType::OrganizationName, "system:nodes");
    params
        .distinguished_name
        .push(DnType::CommonName, format!("system:node:{node_name}"));
    Ok(CertificateSigningRequest {
        metadata: ObjectMeta {
            generate_name: Some("csr-".into()),
            ..Default::default()
        },
        spec: CertificateSigningRequestSpec {
            request: ByteString(params.serialize_request(key)?.pem()?.into_bytes()),
            signer_name: signer.into(),
            usages: Some(vec!["digital signature".into(), usage.into()]),
            ..Default::default()
        },
        status: None,
    })
}

/// Watches the request until it has a certificate chain, or never will.
async fn wait_for_certificate(connection: ClientHandle, name: &str) -> Result<Vec<u8>, CsrFailure> {
    let mut versions = watch::named::<CertificateSigningRequest>(connection, None, name);
    while let Some(version) = versions.next().await {
        let status = match version {
            Ok(Some(request)) => request.status.unwrap_or_default(),
            Ok(None) => break,
            Err(_) => continue,
        };
        for condition in status.conditions.unwrap_or_default() {
            let message = condition
                .message
                .unwrap_or_else(|| "no reason is given".to_owned());
            match condition.type_.as_str() {
                "Denied" => return Err(CsrFailure::Denied { message }),
                "Failed" => return Err(CsrFailure::Failed { message }),
                _ => {}
            }
        }
        if let Some(ByteString(chain)) = status.certificate.filter(|chain| !chain.0.is_empty()) {
            return Ok(chain);
        }
    }
    Err(CsrFailure::Deleted)
}
