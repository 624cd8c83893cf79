//! The one retry loop of a miss.

use super::context::{Miss, Outcome, Search};
use super::remedies::Remedies;
use super::terms::{supply_for, terms};
use crate::driver::Driver;
use crate::error::{Cause, Failure, Refusal};
use crate::gather::Recipient;
use crate::policy::{self, Request};
use crate::pool::Bookmark;

/// How many plans may fail, with no other lane to blame, before a search gives up.
const MOST_FAILED_PLANS: u32 = 6;
/// How often a miss may give memory back to make room. One release is usually enough.
const MOST_RELEASES: u32 = 64;

/// Repeats `attempt` until it has served the request, or has failed in a way that no remedy cures.
///
/// The loop always ends, because every reason to go round again has a bound:
///
/// - Between failures a request's reach only widens, and each reach has a deepest map.
/// - The budget bounds growth, and [`MOST_FAILED_PLANS`] bounds the plans that fail.
/// - Lanes that outrun the search are paused.
/// - Each remedy is used once.
///
/// A search that needs a job of the driver's ends with [`Failure::Paging`], and leaves a bookmark. Its caller
/// repeats the whole miss after the job, and the search then goes on from the bookmark. The jobs have bounds
/// too: the budget limits growths, each split uses up large pages, and [`MOST_RELEASES`] limits releases.
pub(super) fn search<'a, D: Driver, R>(
    miss: &mut Miss<'a, D>,
    (asker, request): (Recipient<'a>, Request),
    mut remedies: Remedies,
    mut attempt: impl FnMut(&mut Miss<'a, D>, &mut Search<'a, D>) -> Result<Outcome<R>, Failure>,
) -> Result<R, Failure> {
    let search = &mut Search::new(miss.holdings.shared, asker, request);
    let bookmark = miss.bookmark.filter(|it| it.request.is_for_same_block(&request));
    (search.request, search.releases) =
        bookmark.map_or((request, 0), |it| (it.request, it.releases));
    let had_stolen = bookmark.is_some_and(|it| it.has_stolen);
    let result = loop {
        if search.request.reach.is_exhaustive() {
            search.rivals.watch(miss.holdings.lanes);
        }
        let outcome = if search.releases > MOST_RELEASES {
            Ok(Outcome::Refused)
        } else {
            attempt(miss, search)
        };
        let failure = match outcome {
            Ok(Outcome::Done(found)) => break Ok(found),
            Ok(Outcome::Next(request)) => {
                search.request = request;
                continue;
            }
            Ok(outcome) => match judge(miss, search, matches!(outcome, Outcome::Refused)) {
                Some(refusal) => refusal,
                None => continue,
            },
            Err(failure) => failure,
        };
        if let Err(failure) = remedies.apply(miss, search, failure) {
            break Err(failure);
        }
    };
    search.sweep.finish(&mut miss.holdings, &search.recipient, &search.first);
    let has_stolen = had_stolen || search.has_stolen;
    if let Err(Failure::Paging) = result {
        *miss.bookmark = Some(Bookmark {
            request: search.request.after_job(),
            releases: search.releases,
            has_stolen,
        });
    } else if let Some(lane) = search.recipient.heap().filter(|_| result.is_ok() && has_stolen) {
        miss.holdings.shared.core(lane.0).counters().count_steal();
    }
    result
}

/// Decides what a refusal or a failed plan means. Returns the refusal if it is final, and otherwise
/// readies the search for another attempt.
fn judge<D: Driver>(miss: &Miss<D>, search: &mut Search<D>, is_refused: bool) -> Option<Failure> {
    let Search { request, first, rivals, .. } = search;
    let (lanes, budget) = (&*miss.holdings.lanes, miss.holdings.memory.budget());
    let supply = supply_for(&miss.holdings, &search.recipient);
    let cause = policy::cause(request.bytes, miss.map, budget, supply);
    // A map sees the lanes one after another, so a refusal is believed only if no other lane has
    // allocated meanwhile. But callers ask about unfinished memory again and again, and that must not
    // hold the other lanes up.
    let was_outrun = rivals.have_allocated(lanes);
    let is_believed = !was_outrun || matches!(cause, Cause::Unfinished(_));
    search.failed_plans += u32::from(!was_outrun);
    let is_spent = search.failed_plans > MOST_FAILED_PLANS || search.releases > MOST_RELEASES;
    if (is_refused && is_believed) || is_spent {
        let (requested_bytes, needed_bytes) = (request.bytes, request.bytes);
        let need = Some(policy::need(&search.request, miss.map, &terms(miss, search)));
        return Some(Failure::Refused(Refusal { requested_bytes, needed_bytes, cause, need }));
    }
    if request.reach.is_exhaustive() {
        rivals.pause(lanes);
    }
    *request = first.after_failure(request.reach);
    None
}
