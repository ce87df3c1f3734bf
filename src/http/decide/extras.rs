//! What goes with an admitted request until its response has been sent.

use http::{Extensions, HeaderMap, StatusCode};

use super::admission::Admission;
use super::settling::Settling;
use crate::http::response::body::Permits;
use crate::http::response::headers::RateLimitHeaders;

/// Only a layer that does more than check has these.
#[derive(Default)]
pub(in crate::http) struct Extras {
    pub admission: Option<Admission>,
    pub settling: Option<Settling>,
    pub permits: Option<Permits>,
    /// Those of the layer's dry run, if it has one beside enforced rules.
    dry_run: Option<Box<Extras>>,
}

impl Extras {
    pub(super) fn new(admission: Option<Admission>, settling: Option<Settling>) -> Box<Self> {
        Box::new(Self { admission, settling, ..Self::default() })
    }

    pub(super) fn join(
        enforced: Option<Box<Self>>,
        dry_run: Option<Box<Self>>,
    ) -> Option<Box<Self>> {
        let Some(mut extras) = enforced else { return dry_run };
        extras.dry_run = dry_run;
        Some(extras)
    }

    /// Gives the handler its [`Admission`].
    pub(in crate::http) fn share_admission(&mut self, extensions: &mut Extensions) {
        if let Some(admission) = self.admission.take() {
            admission.insert_into(extensions);
        }
        if let Some(dry_run) = &mut self.dry_run {
            dry_run.share_admission(extensions);
        }
    }

    /// Settles by the response, and returns the permits that its body must hold.
    #[inline(never)]
    pub(in crate::http) fn finish(
        &mut self,
        status: StatusCode,
        headers: &HeaderMap,
        fields: &mut RateLimitHeaders,
    ) -> Option<Permits> {
        if let Some(settling) = self.settling.take() {
            settling.finish(status, headers, fields);
        }
        let of_dry_run = self.dry_run.take().and_then(|mut it| it.finish(status, headers, fields));
        Permits::join(self.permits.take(), of_dry_run)
    }
}
