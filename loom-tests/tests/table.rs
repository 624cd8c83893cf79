//! The C interface's table of addresses.

use std::sync::Arc;

use cupool_capi::{Entry, Table};
use cupool_loom_tests::explore;
use loom::thread::{JoinHandle, spawn};

type Shared = Arc<Table<u64>>;

/// Of these keys, some start at the same slot as key 1 and some do not.
const OTHER_KEYS: std::ops::Range<u64> = 2..10;

fn table() -> Shared {
    Arc::new(Table::new(2).unwrap())
}

fn start<T: 'static>(
    table: &Shared,
    work: impl FnOnce(&Table<u64>) -> T + 'static,
) -> JoinHandle<T> {
    let table = Arc::clone(table);
    spawn(move || work(&table))
}

fn remove(table: &Table<u64>, key: u64) -> Option<u64> {
    table.get(key).map(Entry::remove)
}

#[test]
fn free_against_a_second_free_of_the_same_address() {
    explore(3, [()], |()| {
        let table = table();
        table.insert(1, 7).unwrap();
        let frees = [(); 2].map(|()| start(&table, |table| remove(table, 1)));
        assert_eq!(Vec::from_iter(frees.into_iter().flat_map(|free| free.join().unwrap())), [7]);
    });
}

#[test]
fn stale_free_against_the_reuse_of_its_address() {
    explore(3, [()], |()| {
        let table = table();
        let inserter = start(&table, |table| table.insert(1, 7).unwrap());
        let freed = start(&table, |table| remove(table, 1)).join().unwrap();
        inserter.join().unwrap();
        assert_eq!(Vec::from_iter(freed.into_iter().chain(remove(&table, 1))), [7]);
    });
}

#[test]
fn holder_against_holder() {
    explore(3, [()], |()| {
        let table = table();
        table.insert(1, 0).unwrap();
        let holders = [1, 2].map(|add| start(&table, move |table| *table.get(1).unwrap() += add));
        holders.into_iter().for_each(|holder| holder.join().unwrap());
        assert_eq!(remove(&table, 1), Some(3));
    });
}

#[test]
fn insert_against_the_removal_of_a_key_in_its_way() {
    explore(3, OTHER_KEYS, |key| {
        let table = table();
        table.insert(1, 1).unwrap();
        let remover = start(&table, |table| remove(table, 1));
        let inserter =
            start(&table, move |table| table.insert(key, key).map(|()| remove(table, key)));
        assert_eq!((remover.join().unwrap(), inserter.join().unwrap()), (Some(1), Ok(Some(key))));
        assert_eq!(table.keys().count(), 0);
    });
}

#[test]
fn search_against_the_removal_of_a_key_that_it_passes() {
    explore(3, OTHER_KEYS, |key| {
        let table = table();
        [1, key].into_iter().for_each(|key| table.insert(key, key).unwrap());
        let removers = [1, key].map(|key| start(&table, move |table| remove(table, key)));
        assert_eq!(removers.map(|remover| remover.join().unwrap()), [Some(1), Some(key)]);
    });
}
