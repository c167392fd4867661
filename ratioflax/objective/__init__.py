"""The objective that training minimises: a weighted sum of loss terms and function terms."""
