"""A generated world of species with known ranges and seasons, their records, and photos of them as logits."""

from datetime import date, timedelta

import numpy as np

EARTH_RADIUS_KM = 6371
TOWNS, LOCALES, GENUS_SIZE = 3000, 200_000, 8
DAYS = [(date(2023, 1, 1) + timedelta(day)).isoformat() for day in range(365)]
WIDTH, SPECIES_SPREAD, PHOTO_NOISE = 16, 0.25, 0.5  # These give about 65% top-1 from a photo alone.


def unit(points):
    return points / np.linalg.norm(points, axis=-1, keepdims=True)


class World:
    """People look for species at `locales`, which cluster around towns all over the globe.

    A species lives in one to three discs with sharp edges, of 100 to 2,500 km in radius. Half of the species live near
    the home of their genus, whose members look alike. Half have a season. Their numbers of records are log-normal.
    """

    def __init__(self, species, records, seed):
        self.random = random = np.random.default_rng(seed)
        self.names = [f"Genus{label // GENUS_SIZE} species{label}" for label in range(species)]
        sizes = random.lognormal(0, 1.5, TOWNS)
        towns = unit(random.normal(size=(TOWNS, 3)))[random.choice(TOWNS, LOCALES, p=sizes / sizes.sum())]
        self.locales = self._moved(towns, random.lognormal(np.log(80), 1, (LOCALES, 1))).astype(np.float32)
        genera = np.arange(species) // GENUS_SIZE
        homes, anywhere = (self.locales[random.integers(LOCALES, size=species)] for _ in range(2))
        homes = np.where(random.random((species, 1)) < 0.5, homes[genera], anywhere)
        self.centres = np.stack([homes, self._moved(homes, 1000), self._moved(homes, 3000)], axis=1).astype(np.float32)
        radii = np.exp(random.uniform(np.log(100), np.log(2500), (species, 3))) / EARTH_RADIUS_KM
        self.edges = np.where(random.random((species, 3)) < [1, 0.5, 0.25], np.cos(radii), 2).astype(np.float32)
        sharpness = random.uniform(1, 6, (species, 1)) * (random.random((species, 1)) < 0.5)
        self.seasons = np.exp(sharpness * np.cos(2 * np.pi * (np.arange(365) / 365 - random.random((species, 1)))))
        self.seasons /= self.seasons.sum(1, keepdims=True)
        shares = random.lognormal(0, 1.5, species)
        self.counts = 1 + random.multinomial(records - species, shares / shares.sum())
        self.looks = random.normal(size=(species, WIDTH))[genera] + random.normal(0, SPECIES_SPREAD, (species, WIDTH))
        self.range_sizes = np.zeros(species)

    def draw(self, photos):
        """Return the records, and `photos` further sightings of each species. Each is a label, a locale and a day."""
        records, sightings, by_axis = [], [], np.ascontiguousarray(self.locales.T)
        for label, count in enumerate(self.counts + photos):
            inside = np.flatnonzero((self.centres[label] @ by_axis >= self.edges[label, :, None]).any(0))
            self.range_sizes[label] = len(inside)
            days = self.random.choice(365, count, p=self.seasons[label])
            rows = np.column_stack([np.full(count, label), self.random.choice(inside, count), days]).astype(np.int32)
            records.append(rows[photos:])
            sightings.append(rows[:photos])
        return np.concatenate(records), np.concatenate(sightings)

    def degrees(self, locales):
        x, y, z = self.locales[locales].T.astype(float)
        return np.degrees(np.arcsin(z.clip(-1, 1))), np.degrees(np.arctan2(y, x))

    def write(self, path, rows, first_title, first_cells):
        """Write a table with GBIF's titles. `first_cells` has a cell for each row."""
        places = [f"{north:.5f},{east:.5f}" for north, east in zip(*self.degrees(slice(None)), strict=True)]
        with path.open("w") as file:
            file.write(f"{first_title},decimalLatitude,decimalLongitude,eventDate\n")
            cells = zip(first_cells, rows[:, 1], rows[:, 2], strict=True)
            file.writelines(f"{first},{places[locale]},{DAYS[day]}\n" for first, locale, day in cells)

    def logits(self, sightings):
        """Return what a perfectly calibrated classifier with a balanced prior says about a photo of each sighting."""
        photos = self.looks[sightings[:, 0]] + self.random.normal(0, PHOTO_NOISE, (len(sightings), WIDTH))
        return (photos @ self.looks.T - (self.looks**2).sum(1) / 2) / PHOTO_NOISE**2

    def true_terms(self, sightings):
        """Return log p(locale, day | species), from the true ranges and seasons."""
        _, locales, days = sightings.T
        discs = zip(self.centres.transpose(1, 2, 0), self.edges.T, strict=True)
        is_inside = np.any([self.locales[locales] @ centres >= edges - 1e-6 for centres, edges in discs], axis=0)
        return np.where(is_inside, np.log(self.seasons[:, days].T / self.range_sizes), -np.inf)

    def _moved(self, points, km):
        return unit(points + self.random.normal(size=points.shape) * km / EARTH_RADIUS_KM)
