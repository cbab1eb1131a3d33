//! One server, with its TLS and its credentials. No secret gets into a message, and no redirect is followed.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::http::Uri;
use ureq::tls::{Certificate, ClientCert, PemItem, PrivateKey, RootCerts, TlsConfig, parse_pem};

use crate::render::text::clipped;
use crate::store::bytes_of;

const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_REPLY_BYTES: u64 = 64 << 10;

#[derive(Clone)]
pub enum Secret {
    /// It is read for each request, so that it can be rotated.
    File(PathBuf),
    Text(String),
}

#[derive(Clone, Default)]
pub struct Access {
    pub bearer_token: Option<Secret>,
    /// `USER:PASSWORD`
    pub basic_auth: Option<Secret>,
    pub tenant: Option<Secret>,
    /// In place of the system's authorities.
    pub authority: Option<PathBuf>,
    /// A certificate and its key.
    pub identity: Option<(PathBuf, PathBuf)>,
}

/// Marks an error that trying again will not mend.
#[derive(Debug)]
pub struct Misconfigured(&'static str);

impl std::fmt::Display for Misconfigured {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(self.0)
    }
}

pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
    pub wait: Duration,
}

pub struct Server {
    url: Uri,
    agent: ureq::Agent,
    access: Access,
}

impl Secret {
    fn read(&self) -> Result<String> {
        let (text, place) = match self {
            Self::File(path) => {
                (encoding_rs::UTF_8.decode(&bytes_of(path)?).0.into_owned(), path.display().to_string())
            }
            Self::Text(text) => (text.clone(), "the environment".to_owned()),
        };
        let text = text.trim();
        ensure!(
            !text.is_empty() && !text.contains(char::is_control),
            "the credential in {place} has to be one line of text"
        );
        Ok(text.to_owned())
    }
}

fn certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    let certificate = |item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None };
    let found: Vec<_> =
        parse_pem(&bytes_of(path)?).map_while(|item| item.ok().map(Ok::<_, ()>)).filter_map(certificate).collect();
    ensure!(!found.is_empty(), "{} holds no certificate. Give a PEM file", path.display());
    Ok(found)
}

impl Server {
    /// `path` is added to the URL, unless it ends so already.
    pub fn new(url: &str, path: &str, access: Access) -> Result<Self> {
        let base = url.trim().trim_end_matches('/');
        if base.contains(['@', '?']) {
            bail!(
                "the URL has a password or a query in it, which every user can see. Use --basic-auth-file or --bearer-token-file"
            );
        }
        let url = format!("{}{path}", base.strip_suffix(path).unwrap_or(base)).parse::<Uri>().ok();
        let url = url.filter(|url| {
            matches!(url.scheme_str(), Some("http" | "https")) && url.host().is_some_and(|host| !host.is_empty())
        });
        let url =
            url.with_context(|| format!("`{base}` is not a URL. Give one such as https://profiles.example.com:4040"))?;
        let roots = access.authority.as_deref().map(certificates).transpose()?;
        let identity = |(certificate, key): &(PathBuf, PathBuf)| -> Result<_> {
            let private = PrivateKey::from_pem(&bytes_of(key)?)
                .map_err(|_| anyhow!("{} holds no private key. Give a PEM file", key.display()))?;
            Ok(ClientCert::new_with_certs(&certificates(certificate)?, private))
        };
        let tls = TlsConfig::builder()
            .root_certs(roots.map_or(RootCerts::PlatformVerifier, |roots| RootCerts::new_with_certs(&roots)))
            .client_cert(access.identity.as_ref().map(identity).transpose()?);
        let config = ureq::Agent::config_builder()
            .tls_config(tls.build())
            .timeout_global(Some(TIMEOUT))
            .http_status_as_error(false);
        let config = config.max_redirects(0).user_agent(concat!("memprof/", env!("CARGO_PKG_VERSION")));
        let server = Self { url, agent: config.build().into(), access };
        server.credentials().map(|_| server)
    }

    fn credentials(&self) -> Result<Vec<(&'static str, String)>> {
        let Access { bearer_token, basic_auth, tenant, .. } = &self.access;
        let [bearer, basic, tenant] =
            [bearer_token, basic_auth, tenant].map(|secret| secret.as_ref().map(Secret::read).transpose());
        let authorization = match (bearer?, basic?) {
            (Some(_), Some(_)) => bail!("there is both a bearer token and a password. Give one of them"),
            (Some(token), _) => Some(format!("Bearer {}", token.trim_start_matches("Bearer "))),
            (_, Some(pair)) if pair.contains(':') => Some(format!("Basic {}", BASE64_STANDARD.encode(pair))),
            (_, Some(_)) => bail!("basic authentication needs USER:PASSWORD"),
            _ => None,
        };
        Ok([("Authorization", authorization), ("X-Scope-OrgID", tenant?)]
            .into_iter()
            .filter_map(|(name, value)| Some((name, value?)))
            .collect())
    }

    pub fn post(&self, headers: &[(&str, &str)], body: &[u8]) -> Result<Reply> {
        let mut request = self.agent.post(&self.url);
        let credentials = self.credentials().context(Misconfigured("no credentials"))?;
        for (name, value) in
            headers.iter().copied().chain(credentials.iter().map(|(name, value)| (*name, value.as_str())))
        {
            request = request.header(name, value);
        }
        let mut response = request.send(body).map_err(|error| {
            let is_tls = matches!(&error, ureq::Error::Io(error) if error.kind() == std::io::ErrorKind::InvalidData)
                || matches!(error, ureq::Error::Tls(_) | ureq::Error::Rustls(_));
            let error = anyhow!("{}: {error}", self.url.authority().map_or("", |authority| authority.as_str()));
            if is_tls {
                error.context(Misconfigured("TLS has failed; check --ca-file, --cert-file and --key-file"))
            } else {
                error
            }
        })?;
        let wait =
            response.headers().get("Retry-After").and_then(|seconds| seconds.to_str().ok()?.parse().ok()).unwrap_or(0);
        // The status is the answer, whatever becomes of the rest.
        let body = response.body_mut().with_config().limit(MAX_REPLY_BYTES).read_to_vec().unwrap_or_default();
        Ok(Reply { status: response.status().as_u16(), body, wait: Duration::from_secs(wait) })
    }

    /// What the server has said, fit for a log: some repeat the credentials that they did not like.
    pub fn harmless(&self, said: &[u8]) -> String {
        let mut text = String::from_utf8_lossy(said).trim().to_owned();
        for secret in [&self.access.bearer_token, &self.access.basic_auth]
            .into_iter()
            .flatten()
            .filter_map(|secret| secret.read().ok())
        {
            let password =
                secret.split_once(':').map_or(secret.trim_start_matches("Bearer "), |(_, password)| password);
            for form in [&BASE64_STANDARD.encode(&secret), password].into_iter().filter(|form| !form.is_empty()) {
                text = text.replace(form, "[left-out]");
            }
        }
        clipped(&text, 300)
    }
}
