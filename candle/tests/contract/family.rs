//! Scopes whose pools are children with floors below their budgets.

use std::sync::Mutex;

use crate::*;

type Cache = Arc<Mutex<Vec<CudaSlice<u8>>>>;

/// A child with no floor, which drops one slice of its cache for each recall.
fn evicting(parent: &Pool) -> (Scope, Cache) {
    let cache = Cache::default();
    let weak = Arc::downgrade(&cache);
    let child = parent.child("cache", BUDGET).floor(0).on_recall(move |_| {
        weak.upgrade().is_some_and(|it| it.try_lock().is_ok_and(|mut it| it.pop().is_some()))
    });
    (Scope::pool(&child.build().unwrap()).unwrap(), cache)
}

fn memory_follows_the_load(context: &Arc<CudaContext>, parent: Builder<Cuda>) {
    let (parent, stream) = (install(parent).unwrap(), context.new_stream().unwrap());
    let [llm, speech] = [(16, 64), (8, 44)].map(|(floor, budget)| {
        Scope::pool(&parent.child("model", budget * MIB).floor(floor * MIB).build().unwrap())
            .unwrap()
    });
    let answers = || {
        let all =
            [reported(context), llm.run(|| reported(context)), speech.run(|| reported(context))];
        assert_eq!(all.map(|(_, total)| total / MIB), [64, 64, 44]);
        all.map(|(free, _)| free / MIB)
    };
    assert_eq!(answers(), [40, 56, 44]);

    let busy = llm.run(|| [16, 32].map(|size| filled(&stream, size * MIB, 1)));
    assert_eq!(answers(), [8, 8, 16]);
    assert!(speech.run(|| is_full(&stream)));
    drop(speech.run(|| [(); 2].map(|()| filled(&stream, 8 * MIB, 2))));
    assert_eq!(last_byte(&stream, &busy[1]), 1);

    drop(busy);
    assert_eq!(answers(), [40, 56, 44]);
    speech.run(|| uninitialised(&stream, 44 * MIB)).unwrap();
    // The floors may split what a fixed parent has left.
    drop([(); 10].map(|()| uninitialised(&stream, 4 * MIB).unwrap()));
}

fn a_recall_keeps_stream_order(context: &Arc<CudaContext>, parent: Builder<Cuda>) {
    let parent = install(parent).unwrap();
    let (main, side) = (context.new_stream().unwrap(), context.new_stream().unwrap());
    let ((scope, cache), (other, _)) = (evicting(&parent), evicting(&parent));
    let (mut seen, block) = (filled(&side, 1, 0), scope.run(|| filled(&side, LARGE, 1)));
    read_late(&side, &block, &mut seen);
    cache.lock().unwrap().push(block);
    // The slice is now all that keeps its pool, so the handler also closes that pool's lanes.
    drop(scope);
    let taken = other.run(|| filled(&main, LARGE, 2));
    assert!(cache.lock().unwrap().is_empty());
    assert_eq!((last_byte(&side, &seen), last_byte(&main, &taken)), (1, 2));
}

alone! {
    fn memory_follows_the_load_below_a_growing_parent(context) {
        memory_follows_the_load(context, tight(context));
    }

    fn memory_follows_the_load_below_a_fixed_parent(context) {
        memory_follows_the_load(context, tight(context).fixed());
    }

    fn a_recall_keeps_stream_order_below_a_growing_parent(context) {
        a_recall_keeps_stream_order(context, tight(context));
    }

    fn a_recall_keeps_stream_order_below_a_fixed_parent(context) {
        a_recall_keeps_stream_order(context, tight(context).fixed());
    }

    fn the_drivers_graph_memory_is_not_free_for_a_child(context) {
        let (parent, stream) = (install(tight(context)).unwrap(), context.new_stream().unwrap());
        let (scope, _) = evicting(&parent);
        let (graph, ()) = capture(&stream, || drop(filled(&stream, MIB, 1)));
        graph.launch().unwrap();
        stream.synchronize().unwrap();
        let answer = scope.run(|| reported(context));
        assert!(answer.0 < BUDGET && answer == reported(context), "{answer:?}");
    }

    fn scopes_on_one_stream_recall_from_each_other_without_deadlock(context) {
        let (parent, stream) = (install(tight(context)).unwrap(), context.new_stream().unwrap());
        let children = [(); 2].map(|()| evicting(&parent));
        let fill = |(scope, cache): &(Scope, Cache), count| {
            for _ in 0..count {
                let slice = scope.run(|| uninitialised(&stream, 8 * MIB));
                cache.lock().unwrap().extend(slice);
            }
        };
        fill(&children[0], 8);
        std::thread::scope(|threads| {
            children.iter().for_each(|child| _ = threads.spawn(move || fill(child, 200)));
        });
        assert!(parent.total_stats().unwrap().frees > 0);
        children.iter().for_each(|(_, cache)| cache.lock().unwrap().clear());
        uninitialised(&stream, BUDGET).unwrap();
    }
}
