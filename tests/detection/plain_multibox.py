"""The MultiBox loss one prior at a time, in float64. It defines what the fast form must give."""

import math

import torch


def area(box):
    return max(box[2] - box[0], 0) * max(box[3] - box[1], 0)


def iou(a, b):
    shared = area([max(a[0], b[0]), max(a[1], b[1]), min(a[2], b[2]), min(a[3], b[3])])
    return shared / (area(a) + area(b) - shared) if shared else 0.0


def centre_and_size(box):
    return [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2], [box[2] - box[0], box[3] - box[1]]


def encoded(head, box, prior, variances):
    (centre, size), (its_centre, its_size) = centre_and_size(prior), centre_and_size(box)
    if head.coding == "centre":
        target = [(its_centre[k] - centre[k]) / size[k] for k in (0, 1)]
        target += [math.log(its_size[k] / size[k]) for k in (0, 1)]
    else:
        unit = size if head.coding == "scaled_corner" else [1, 1]
        target = [(box[k] - prior[k]) / unit[k % 2] for k in range(4)]
    return [t / v for t, v in zip(target, variances, strict=True)] if head.use_variances else target


def decoded(head, offsets, prior, variances):
    if head.use_variances:
        offsets = [t * v for t, v in zip(offsets, variances, strict=True)]
    centre, size = centre_and_size(prior)
    if head.coding != "centre":
        unit = size if head.coding == "scaled_corner" else [1, 1]
        return [prior[k] + offsets[k] * unit[k % 2] for k in range(4)]
    x, y = (centre[k] + offsets[k] * size[k] for k in (0, 1))
    w, h = (math.exp(offsets[k + 2]) * size[k] for k in (0, 1))
    return [x - w / 2, y - h / 2, x + w / 2, y + h / 2]


def matched(rule, boxes, truths):
    """{prior: object} and the priors that may take part at all."""
    usable = [
        p
        for p, box in enumerate(boxes)
        if not rule.inside_only or all(0 <= side <= 1 for side in box)
    ]
    pairs = [(-iou(boxes[p], truth), p, t) for p in usable for t, truth in enumerate(truths)]
    pairs = sorted(pair for pair in pairs if -pair[0] > 1e-6)
    matches = {}
    for _, p, t in pairs:
        if p not in matches and t not in matches.values():
            matches[p] = t
    if rule.matching == "per_prior":
        for negated, p, t in pairs:
            if -negated >= rule.overlap:
                matches.setdefault(p, t)
    return matches, usable


def confidence_loss(head, scores, column):
    if head.scores == "softmax":
        return scores.exp().sum().log() - scores[column]
    chances = scores.sigmoid()
    return -sum((p if k == column else 1 - p).log() for k, p in enumerate(chances))


def location_loss(head, offsets, target, variances, compared):
    total = offsets.sum() * 0
    for k in range(4):
        if head.loss.learn_inside and not 0 <= compared[k] <= 1:
            continue
        d = (offsets[k] - target[k]) / (1 if head.use_variances else variances[k])
        total = total + (d * d / 2 if head.loss.location == "l2" or abs(d) < 1 else abs(d) - 0.5)
    return total


def hardest(rule, candidates, losses, wanted, boxes):
    ranked = sorted(candidates, key=lambda p: -losses[p])
    if rule.mining_overlap is not None:
        apart = []
        for p in ranked[: rule.mining_candidates]:
            if all(iou(boxes[p], boxes[other]) <= rule.mining_overlap for other in apart):
                apart.append(p)
        ranked = apart
    return ranked[:wanted]


def multibox_loss(head, offsets, scores, priors, objects):
    """`objects` lists each image's (box, class) pairs. The tensors are as in `Predictions`."""
    rule, (anchors, variances) = head.loss, priors.tolist()
    columns = [k for k in range(head.columns) if k != head.background]
    total, positives = offsets.sum() * 0 + scores.sum() * 0, 0
    for image, own in enumerate(objects):
        everything, truths = range(len(anchors)), [box for box, _ in own]
        predicted = [
            decoded(head, offsets[image, p, 0].tolist(), anchors[p], variances[p])
            for p in everything
        ]
        boxes = predicted if rule.match_predictions else anchors
        matches, usable = matched(rule, boxes, truths)

        confidence, location = {}, dict.fromkeys(everything, torch.zeros(()))
        for p in everything:
            column = head.background
            if p in matches:
                box, label = own[matches[p]]
                column = columns[0 if rule.agnostic else label]
                mine = offsets[image, p, 0 if head.shared_offsets else column]
                target = encoded(head, box, anchors[p], variances[p])
                location[p] = location_loss(head, mine, target, variances[p], boxes[p])
            confidence[p] = confidence_loss(head, scores[image, p], column)

        losses = {p: (confidence[p] + location[p]).item() for p in everything}
        spread = anchors if rule.mining_on_priors else predicted
        if rule.mining == "none":
            used = everything
        elif rule.mining == "examples":
            used = hardest(rule, usable, losses, rule.examples if own else 0, spread)
        else:
            candidates = [
                p
                for p in usable
                if p not in matches
                and max((iou(boxes[p], box) for box in truths), default=0) < rule.negative_overlap
            ]
            wanted = int(len(matches) * rule.negative_ratio)
            used = [*matches, *hardest(rule, candidates, losses, wanted, spread)]
        total = total + sum(confidence[p] + rule.location_weight * location[p] for p in used)
        positives += sum(p in matches for p in used)

    images = len(objects)
    divisors = {
        "positives": positives,
        "priors": images * len(anchors),
        "images": images,
        "none": 1,
    }
    return rule.weight * total / max(1, divisors[rule.divisor])
