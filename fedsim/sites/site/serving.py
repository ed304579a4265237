"""A site on the link: it dials the hub and answers, until it is stopped."""

import threading

from fedsim.runtime.progress import notice
from fedsim.sites.cards import Invitation
from fedsim.sites.keys import read_key
from fedsim.sites.link.site_end import SiteEnd
from fedsim.sites.site.answers import open_site
from fedsim.sites.site.folder import SiteFolder
from fedsim.study.source import fedsim_digest


def serve_site(folder: SiteFolder, hub: Invitation, stop: threading.Event) -> None:
    with open_site(folder) as site:
        SiteEnd(hub, read_key(folder.key_file), fedsim_digest()).serve(site.answer_bundle, notice, stop)
