//! Requests for API objects. Unlike kube's own, each has a time limit, and its response is decoded by [`crate::decode`].

use std::marker::PhantomData;
use std::time::Duration;

use http::StatusCode;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::ListMeta;
use kube::api::{DeleteParams, GetParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::{Request, request};
use kube::{Client, Error, Resource, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;

use crate::decode;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);
/// For one page of a list. It equals the API server's own request timeout.
const LIST_TIMEOUT: Duration = Duration::from_secs(60);

/// A built-in kind of object.
pub trait ApiObject: Resource<DynamicType = ()> + DeserializeOwned + Send + 'static {}

impl<K: Resource<DynamicType = ()> + DeserializeOwned + Send + 'static> ApiObject for K {}

pub struct Api<K> {
    pub(crate) client: Client,
    pub(crate) requests: Request,
    kind: PhantomData<fn() -> K>,
}

/// One page of a list. Items stay raw JSON, so that one that cannot be decoded does not fail the others.
#[derive(Deserialize)]
pub(crate) struct ListPage {
    pub(crate) metadata: ListMeta,
    pub(crate) items: Option<Vec<Box<RawValue>>>,
}

impl<K: ApiObject> Api<K> {
    /// The objects of all namespaces, or of a kind that has none.
    pub fn all(client: Client) -> Self {
        Self::new(client, None)
    }

    pub fn namespaced(client: Client, namespace: &str) -> Self {
        Self::new(client, Some(namespace))
    }

    pub(crate) fn new(client: Client, namespace: Option<&str>) -> Self {
        Self {
            client,
            requests: Request::new(K::url_path(&(), namespace)),
            kind: PhantomData,
        }
    }

    /// Uses another version of the kind's API group. `K` must be able to hold that version's objects.
    pub fn in_version(mut self, version: &str) -> Self {
        let own = format!("/{}/", K::version(&()));
        self.requests.url_path = self
            .requests
            .url_path
            .replacen(&own, &format!("/{version}/"), 1);
        self
    }

    pub async fn get(&self, name: &str) -> Result<K> {
        let request = self.requests.get(name, &GetParams::default());
        decode_response(&self.send(request).await?)
    }

    pub async fn get_opt(&self, name: &str) -> Result<Option<K>> {
        match self.get(name).await {
            Err(error) if status_code(&error) == Some(StatusCode::NOT_FOUND.as_u16()) => Ok(None),
            result => result.map(Some),
        }
    }

    /// All objects that match the selector, without paging.
    pub async fn list(&self, field_selector: &str) -> Result<Vec<K>> {
        let page = self
            .page(&ListParams::default().fields(field_selector))
            .await?;
        let items = page.items.iter().flatten();
        items.map(|item| decode_response(item.get())).collect()
    }

    pub(crate) async fn page(&self, params: &ListParams) -> Result<ListPage> {
        let request = self.requests.list(params).map_err(Error::BuildRequest)?;
        let text = with_timeout(LIST_TIMEOUT, self.client.request_text(request)).await?;
        serde_json::from_str(&text).map_err(Error::SerdeError)
    }

    pub async fn create(&self, object: &K) -> Result<K>
    where
        K: Serialize,
    {
        let request = self
            .requests
            .create(&PostParams::default(), encode_body(object)?);
        decode_response(&self.send(request).await?)
    }

    /// Posts to a subresource whose response has the type of the request, such as a service account's `token`.
    pub async fn create_subresource<T: Serialize + DeserializeOwned>(
        &self,
        subresource: &str,
        name: &str,
        object: &T,
    ) -> Result<T> {
        let params = PostParams::default();
        let request =
            self.requests
                .create_subresource(subresource, name, &params, encode_body(object)?);
        decode_response(&self.send(request).await?)
    }

    pub async fn replace(&self, name: &str, object: &K) -> Result<K>
    where
        K: Serialize,
    {
        let params = PostParams::default();
        let request = self.requests.replace(name, &params, encode_body(object)?);
        decode_response(&self.send(request).await?)
    }

    /// A strategic merge patch.
    pub async fn patch(&self, name: &str, patch: &Value) -> Result<()> {
        let params = PatchParams::default();
        let request = self.requests.patch(name, &params, &Patch::Strategic(patch));
        self.send(request).await?;
        Ok(())
    }

    /// A strategic merge patch.
    pub async fn patch_status(&self, name: &str, patch: &Value) -> Result<K> {
        let params = PatchParams::default();
        let request =
            self.requests
                .patch_subresource("status", name, &params, &Patch::Strategic(patch));
        decode_response(&self.send(request).await?)
    }

    /// A forced server-side apply, which takes the fields over from any other manager.
    pub async fn apply(&self, name: &str, manager: &str, object: &K) -> Result<()>
    where
        K: Serialize,
    {
        let params = PatchParams::apply(manager).force();
        let request = self.requests.patch(name, &params, &Patch::Apply(object));
        self.send(request).await?;
        Ok(())
    }

    pub async fn delete(&self, name: &str, params: &DeleteParams) -> Result<()> {
        let request = self.requests.delete(name, params);
        self.send(request).await?;
        Ok(())
    }

    /// Deletes all objects that match the selector.
    pub async fn delete_collection(&self, field_selector: &str) -> Result<()> {
        let selection = ListParams::default().fields(field_selector);
        let request = self
            .requests
            .delete_collection(&DeleteParams::default(), &selection);
        self.send(request).await?;
        Ok(())
    }

    async fn send(
        &self,
        request: Result<http::Request<Vec<u8>>, request::Error>,
    ) -> Result<String> {
        let request = request.map_err(Error::BuildRequest)?;
        with_request_timeout(self.client.request_text(request)).await
    }
}

fn encode_body(object: &impl Serialize) -> Result<Vec<u8>> {
    serde_json::to_vec(object).map_err(Error::SerdeError)
}

fn decode_response<T: DeserializeOwned>(json: &str) -> Result<T> {
    decode::object(json).map_err(Error::SerdeError)
}

/// Applies the request timeout. Without it, a connection that is lost with no reset would hold a request for minutes.
pub async fn with_request_timeout<T>(request: impl Future<Output = Result<T>>) -> Result<T> {
    with_timeout(REQUEST_TIMEOUT, request).await
}

async fn with_timeout<T>(timeout: Duration, request: impl Future<Output = Result<T>>) -> Result<T> {
    tokio::time::timeout(timeout, request)
        .await
        .map_err(|elapsed| Error::Service(elapsed.into()))?
}

/// The HTTP status of an error that the API server itself gave.
pub fn status_code(error: &Error) -> Option<u16> {
    match error {
        Error::Api(status) => Some(status.code),
        _ => None,
    }
}
