use memprof_tests::Sandbox;

#[test]
fn the_page_zooms_searches_sorts_and_inverts_and_keeps_its_view_in_the_url() {
    let sandbox = Sandbox::default();
    sandbox.run("memprof profile -- split 1");
    sandbox.browse("explore");
}

#[test]
fn dragging_over_a_timeline_redraws_the_graph_for_that_range() {
    let sandbox = Sandbox::default();
    sandbox.run("cp $W/split early; cp $W/split late; memprof profile -- sh -c './early 1; ./late 1'");
    sandbox.browse("range");
}

#[test]
fn markup_in_a_name_is_shown_as_text() {
    let sandbox = Sandbox::default();
    sandbox.write("<img src=x> @@DATA@@", "main;</script><img src=x onerror=alert(1)> 3000\nmain;<!--<script> 1000\n");
    sandbox.write("before", "main;</script><img src=x onerror=alert(1)> 1\nmain;<!--<script> 1\n");
    sandbox.run("memprof report '<img src=x> @@DATA@@' --base before");
    sandbox.browse("hostile");
}
