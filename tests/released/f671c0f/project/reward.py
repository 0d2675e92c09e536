def score(response):
    return float(response[:1].isdigit())
